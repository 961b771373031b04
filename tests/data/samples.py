"""Shorthand for writing conversations and files, and for reading them back."""

import json
from pathlib import Path

from draftsmith.data.source import Reader, Source


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extras):
    return {"role": "assistant", "content": content, **extras}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path: Path, records) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def reader(source) -> Reader:
    return Reader(Source.from_string(str(source)))


def conversations(source):
    return [list(row.messages) for row in reader(source)]
