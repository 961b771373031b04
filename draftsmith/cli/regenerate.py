"""`draftsmith regenerate`."""

from typing import Annotated

import typer

from draftsmith.files import output_path


def regenerate(
    src: Annotated[str, typer.Argument(help="A file, a folder or a Hub dataset.")],
    out: Annotated[str, typer.Option(help="The JSONL file to write.")],
    target: Annotated[str | None, typer.Option(help="The model that answers; with --endpoint, its name there.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible server's URL. The key is read from OPENAI_API_KEY.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(help="A recipe, for its target, chat settings and the answers' temperature and length."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Sequences decoded together, or requests in flight.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a recipe key. Repeatable.")
    ] = None,
) -> None:
    """Rewrite a dataset's assistant turns with the target. The same command resumes."""
    from draftsmith.data.source import Source
    from draftsmith.distill.regenerate import Regeneration
    from draftsmith.options.decoding import without_none
    from draftsmith.train.recipe import Recipe
    from draftsmith.train.recipe_file import parse_assignment

    flags = {
        "target": target,
        "data.max_new_tokens": max_new_tokens,
        "data.temperature": temperature,
        "data.batch_size": batch_size,
    }
    loaded = Recipe.load(recipe, dict(map(parse_assignment, assignments or ())) | without_none(flags))
    Regeneration(
        Source.from_string(src),
        loaded.target,
        loaded.chat,
        loaded.answering,
        loaded.loading,
        loaded.data.batch_size,
        endpoint,
    ).write(output_path(out))
