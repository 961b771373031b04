"""Drafter architectures, one file each."""

from draftsmith.heads.base import Head
from draftsmith.heads.methods.dflash import DFlash
from draftsmith.heads.methods.dflash2 import DFlash2
from draftsmith.heads.methods.dspark import DSpark
from draftsmith.heads.methods.eagle import Eagle
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.heads.methods.medusa import Medusa
from draftsmith.heads.methods.mtp import Mtp
from draftsmith.heads.methods.native_mtp import NativeMtp
from draftsmith.heads.methods.redrafter import Redrafter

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
