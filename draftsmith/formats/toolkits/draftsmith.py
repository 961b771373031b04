"""Our own format, which holds every drafter. `formats/folder.py` reads and writes it, for training too."""

import shlex
from pathlib import Path

from draftsmith.formats import NATIVE
from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.folder import save_drafter
from draftsmith.formats.refusals import Refusal
from draftsmith.heads import METHODS


class Native(Format):
    name = NATIVE
    summary = "Draftsmith's own folder."

    @property
    def methods(self) -> list[str]:
        return list(METHODS)

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return ()

    def write(self, folder: Path, contents: Contents) -> None:
        save_drafter(folder, contents.drafter, contents.config, contents.target.tokenizer)

    def command(self, contents: Contents, launch: Launch) -> str:
        return shlex.join(["draftsmith", "generate", launch.place, "Hello"])


DRAFTSMITH = Native()
