"""`draftsmith inspect`: what a source is read as, before any time is spent on it."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from draftsmith.data.counts import Counts, listed
from draftsmith.data.images.image import Image
from draftsmith.data.images.tokens import ImageToken, with_placeholders
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.rows import Example, Logged, Row, images_in
from draftsmith.errors import DraftsmithError
from draftsmith.progress import printable, warn

if TYPE_CHECKING:
    from draftsmith.data.images.processor import Processor
    from draftsmith.data.source import Reader

_TOKENIZED_ROWS, _LONGEST_EXAMPLE = 1000, 131_072
_MEASURED_IMAGES = 100
_SHOWN_CHARACTERS = 1000
_LABEL_WIDTH = 13


def inspect(
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="A file, a folder or a Hub dataset id. Options follow it, as in openai/gsm8k,config=main,split=test "
            "or data.csv,prompt=COLUMN,response=COLUMN.",
        ),
    ],
    target: Annotated[
        str | None, typer.Option(help="Show the tokens that are supervised with this model's chat template.")
    ] = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print every row as it is read, one JSON object a line.")
    ] = False,
) -> None:
    """Show how a dataset is read: its shape, its counts, the rows skipped and a sample."""
    from draftsmith.data.source import Reader, Source

    if jsonl and target:
        raise DraftsmithError("--jsonl prints rows before they are tokenized, so it takes no --target. Give only one.")
    reader = Reader(Source.from_string(src))
    if jsonl:
        for row in reader:
            # Bytes, because JSON Lines is UTF-8 whatever the console's encoding.
            typer.echo(_json_line(row.to_json()).encode())
    else:
        _summarise(reader, target)
    if skipped := reader.describe_skipped():
        warn(f"{skipped}.")


def _json_line(value: object) -> str:
    """JSON with legible text, and with no character that a terminal obeys or that a reader takes for a line break."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _summarise(reader: "Reader", target: str | None) -> None:
    from draftsmith.data.records.traffic import SAMPLED_ROWS, Traffic

    answered, categories, images = 0, Counter[str](), Counter[int]()
    first_rows: list[Row] = []
    logged: list[Logged] = []
    for row in reader:
        answered += not row.messages or any(message["role"] == "assistant" for message in row.messages)
        images[len(images_in(row.messages))] += 1
        categories.update([row.category] if row.category else [])
        logged += [row.logged] * (len(logged) < SAMPLED_ROWS)
        if len(first_rows) < (_TOKENIZED_ROWS if target else 1) and images.total() - images[0] <= _MEASURED_IMAGES:
            first_rows.append(row)
    _show("Source", reader.source.path)
    _show("Shape", reader.shape)
    _show("Rows", f"{reader.rows:,} ({answered:,} with answers)")
    _show("Skipped", f"{reader.skipped.total():,}" + (f" ({_counted(reader.skipped)})" if reader.skipped else ""))
    if total := sum(count * rows for count, rows in images.items()):
        _show("Images", f"{total:,} in {reader.rows - images[0]:,} rows")
    _show("Filtered out", reader.selection.describe())
    _show("Models", _counted(reader.census.models))
    _show("Dates", reader.census.dates)
    _show("Structured", reader.census.on_structured_output())
    _show("Categories", _counted(categories))
    _show("Logged", Traffic.of(logged).describe())
    _show("Not read", ", ".join(filter(None, reader.ignored_columns)))
    if target:
        _show_tokens(first_rows, target)
    else:
        _show_row(first_rows[0])


def _show_row(row: Row) -> None:
    _show("Sample", row.origin)
    for message in row.messages:
        said = "[image] " * len(images_in([message])) + message["content"]
        _show(f"  {message['role']}", _shortened(said or _json_line(message.get("tool_calls", ""))))
    if not row.messages:
        _show("  content", _shortened(row.text or _json_line(row.to_json())))


def _show_tokens(rows: list[Row], target: str) -> None:
    from draftsmith.data.chat.format import ChatFormat
    from draftsmith.models.loading.checkpoint import load_config, load_tokenizer
    from draftsmith.models.loading.processor import processor_for

    images = [image for row in rows for image in images_in(row.messages)][:_MEASURED_IMAGES]
    processor = processor_for(target, load_config(target), trust_remote_code=False) if images else None
    chat = ChatFormat(load_tokenizer(target), longest=_LONGEST_EXAMPLE, processor=processor)
    if processor:
        _show("Image tokens", _image_costs(processor, images))
    tokens, supervised, counts = 0, 0, Counts()
    answered: tuple[Row, Example] | None = None
    asked: tuple[Row, Example] | None = None
    for row in rows:
        examples, left_out = chat.examples(row)
        counts += left_out
        tokens += sum(len(example.tokens) for example in examples)
        supervised += sum(sum(example.mask) for example in examples)
        if examples:
            answered = answered or (row, examples[0])
        elif not left_out.skipped:
            try:
                prompt = chat.first_prompt(row)
                asked = asked or (row, Example(tuple(prompt), (False,) * len(prompt)))
            except TemplateRefusal as refusal:
                counts.skip(refusal.reason)
    _show("Refused", listed(counts.skipped))
    _show("Not printed", listed(counts.dropped))
    _show("Cut off", f"{counts.cut_off:,} of {counts.answers:,} answers" if counts.cut_off else None)
    if counts.skipped:
        warn(f"Skipped {counts.skipped.total():,} of the first {len(rows):,} rows ({listed(counts.skipped)}).")
    if answered:
        row, example = answered
        _show("Tokens", f"{tokens:,} in the first {len(rows):,} rows, {supervised:,} of them supervised")
        _show("Sample", f"{row.origin}, with the supervised tokens between [[ and ]]")
    elif asked:
        row, example = asked
        _show("Tokens", f"none supervised in the first {len(rows):,} rows: the target will write the answers")
        _show("Sample", f"{row.origin}, as a prompt")
    else:
        return
    typer.echo()
    for is_supervised, run in groupby(zip(example.tokens, example.mask, strict=True), key=lambda pair: pair[1]):
        text = printable(_shortened(chat.tokenizer.decode(_without_images(token for token, _ in run))))
        typer.echo(typer.style(f"[[{text}]]", fg="green", bold=True) if is_supervised else text, nl=False)
    typer.echo()


def _image_costs(processor: "Processor", images: list[Image]) -> str | None:
    costs = []
    for image in images:
        with suppress(TemplateRefusal):  # Its row is counted as refused.
            costs.append(processor.expansion(image, {}).tokens)
    spread = (
        f"{min(costs):,} to {max(costs):,} for each, and {sum(costs) // len(costs):,} on average" if costs else None
    )
    return spread and f"{spread}, of the first {len(costs):,}"


def _without_images(tokens: Iterable[int]) -> list[int]:
    """Keep one placeholder token of each image."""
    return with_placeholders([token for token in tokens if not (isinstance(token, ImageToken) and token.index)])


def _show(label: str, value: str | None) -> None:
    if value:
        typer.echo(f"{label:<{_LABEL_WIDTH}}" + printable(value).replace("\n", "\n" + " " * _LABEL_WIDTH))


def _counted(counts: Counter[str]) -> str:
    return _shortened(", ".join(f"{name}: {count:,}" for name, count in counts.most_common()))


def _shortened(text: str) -> str:
    half, left_out = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return f"{text[:half]} ... ({left_out:,} more characters) ... {text[-half:]}" if left_out > half else text
