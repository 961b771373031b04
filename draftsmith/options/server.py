"""The server's own options."""

from pydantic import Field

from draftsmith.schema import Schema


class ServerSettings(Schema):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes a free one.")
    api_key: str | None = Field(default=None, min_length=1)
    served_model_name: str | None = Field(default=None, description="What clients call the model; by default TARGET.")
    batch_size: int = Field(default=16, ge=1, le=1024, description="Sequences decoded together.")
    max_queue: int = Field(default=128, ge=0, description="Requests that may wait beyond the batch, before 429.")
    max_body_bytes: int = Field(default=2**21, gt=0, description="The largest request, before 413.")
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens in a prompt and its answer, before 400."
    )
    kv_cache_gb: float | None = Field(
        default=None, gt=0, description="The memory for the target's and the drafter's KV cache."
    )
    prefill_tokens: int = Field(default=256, gt=0, description="Prompt tokens that are prefilled between two rounds.")
    max_tpot_p99: float | None = Field(
        default=None, gt=0, description="Milliseconds per token. Speculation is switched off while it breaches this."
    )
