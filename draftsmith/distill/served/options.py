"""The `teacher` section of a recipe."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, field_validator

from draftsmith.files import default_cache
from draftsmith.schema import Schema


class TeacherOptions(Schema):
    endpoints: list[str] = Field(
        default_factory=list,
        description="The URLs of vLLM servers that run the target. Without any, the target runs in the trainer.",
    )
    shared_dir: str | None = Field(
        default=None,
        min_length=1,
        description="The folder to which the servers write hidden states, under the same path on every machine. "
        "The default is `hidden-states` in Draftsmith's cache.",
    )
    wait_minutes: NonNegativeFloat = Field(
        default=2, description="How long to wait once no server answers, before the run stops resumably."
    )

    @field_validator("endpoints", mode="before")
    @classmethod
    def _one_or_many(cls, endpoints: Any) -> Any:
        return [url.strip() for url in endpoints.split(",")] if isinstance(endpoints, str) else endpoints

    @field_validator("endpoints")
    @classmethod
    def _plain_urls(cls, endpoints: list[str]) -> list[str]:
        for parts in map(urlsplit, endpoints):
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("give each server's URL, such as http://localhost:8000")
            if "@" in parts.netloc or parts.query:
                raise ValueError("a recipe is saved with its run, so keep secrets out of a URL. Use OPENAI_API_KEY")
        return list(dict.fromkeys(endpoints))

    @property
    def folder(self) -> Path:
        return (Path(self.shared_dir).expanduser() if self.shared_dir else default_cache() / "hidden-states").absolute()
