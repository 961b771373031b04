"""Drafter architectures, one file each."""

from draftsmith.heads.base import Head
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.dflash2 import DFlash2
from draftsmith.heads.dspark import DSpark
from draftsmith.heads.eagle import Eagle
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.medusa import Medusa
from draftsmith.heads.mtp import Mtp
from draftsmith.heads.native_mtp import NativeMtp
from draftsmith.heads.redrafter import Redrafter

HEADS: dict[str, type[Head]] = {
    "medusa": Medusa,
    "redrafter": Redrafter,
    "eagle": Eagle,
    "eagle3": Eagle3,
    "mtp": Mtp,
    "dflash": DFlash,
    "dspark": DSpark,
    "dflash2": DFlash2,
    "native-mtp": NativeMtp,
}
