"""The server's own options."""

from pydantic import Field

from draftsmith.schema import Schema


class ServerSettings(Schema):
    host: str = Field(
        default="127.0.0.1",
        description="The address to listen on. The server has no TLS, so use a proxy for any but a local one.",
    )
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    api_key: str | None = Field(
        default=None,
        min_length=1,
        description="If set, every route except /health requires this bearer token. It can also come from "
        "DRAFTSMITH_API_KEY.",
    )
    served_model_name: str | None = Field(
        default=None, description="The model name that clients use. By default it is the target's."
    )
    batch_size: int = Field(default=16, ge=1, le=1024, description="The number of requests that are decoded together.")
    max_queue: int = Field(
        default=128, ge=0, description="The number of further requests that may wait. Any others get status 429."
    )
    max_body_bytes: int = Field(
        default=2**21, gt=0, description="The size limit of a request's body. A larger one gets status 413."
    )
    max_images: int = Field(default=8, ge=0, description="The most images in a request. More get status 400.")
    max_image_pixels: int = Field(
        default=2**24,
        gt=0,
        description="The most pixels in all of a request's images. Running answers wait while an image is encoded.",
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="The most tokens in a prompt and its answer. A longer request gets status 400. By default, as "
        "many as the target and the KV pool allow.",
    )
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        description="The size of the KV pool for the target and the drafter together. By default it holds a full "
        "batch, within 70% of free GPU memory or 10% of free main memory.",
    )
    prefill_tokens: int = Field(
        default=256,
        gt=0,
        description="The prompt tokens that are prefilled between two rounds. Fewer keep running answers smoother.",
    )
    max_tpot_p99: float | None = Field(
        default=None,
        gt=0,
        description="A limit on the 99th percentile of time per token, in milliseconds. Speculation is paused while "
        "it is the cause of a breach.",
    )
