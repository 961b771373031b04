"""Drafter architectures, one file each."""

from draftsmith.heads.base import Head
from draftsmith.heads.medusa import Medusa

HEADS: dict[str, type[Head]] = {
    "medusa": Medusa,
}
