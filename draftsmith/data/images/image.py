"""One image, kept as the bytes of its file, and the ways in which data and requests give one."""

import base64
import binascii
import io
import re
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from os import PathLike, fspath
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import unquote

from draftsmith.data.limits import UnusableRow
from draftsmith.errors import DraftsmithError

MAX_PIXELS, MAX_BYTES = 50_000_000, 20_000_000
INSTALL = "Images need an extra: pip install 'draftsmith[images]'."
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"  # Pillow would hand some others to another program.
_BASE64_FILE = re.compile("iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk.{6}AAAA|SUkqA|TU0AK")  # how those formats begin
_CORRUPT = "an image that is corrupt or of an unknown format"
_TOO_LARGE = f"an image of more than {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes"
_DECODING = Lock()  # A small file can hold a large image, so a server's threads check one at a time.


@dataclass(frozen=True)
class Files:
    """Where the paths of images lead. Without a folder, no file is read."""

    folder: Path | None = None
    is_confined: bool = False  # The paths come from other people's requests, and so must stay inside the folder.

    def read(self, name: str) -> bytes:
        if self.folder is None:
            raise UnusableRow("an image that is a path, where only a data URL is taken")
        try:
            file = (self.folder / name).resolve()
            if not file.is_file() or (self.is_confined and not file.is_relative_to(self.folder.resolve())):
                raise FileNotFoundError
            with file.open("rb") as content:
                return content.read(MAX_BYTES + 1)
        except (OSError, ValueError):
            raise UnusableRow("a missing image file") from None


NO_FILES, OWN_FILES = Files(), Files(Path())


@dataclass(frozen=True)
class Image:
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, source: Any, files: Files) -> "Image":
        """`source` is a data URL, a path, a file's bytes, a value of `datasets`' image feature, or a Pillow image."""
        image = cls(_content(source, files))
        with _DECODING:
            image._decoded().close()
        return image

    @cached_property
    def digest(self) -> str:
        return sha256(self.content).hexdigest()

    def data_url(self) -> str:
        with self._opened() as opened:
            return f"data:{opened.get_format_mimetype()};base64,{base64.b64encode(self.content).decode()}"

    def pixels(self) -> Any:
        """Return it as vLLM gives it to a processor: upright, in RGB, and on white where it is transparent."""
        from PIL import ImageOps

        image = ImageOps.exif_transpose(self._decoded())
        if image.has_transparency_data:
            image = _pillow().alpha_composite(_pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def _opened(self) -> Any:
        """This reads only the header."""
        pillow = _pillow()
        try:
            opened = pillow.open(io.BytesIO(self.content), formats=_FORMATS)
        except pillow.DecompressionBombError:
            raise UnusableRow(_TOO_LARGE) from None
        except (OSError, ValueError):
            raise UnusableRow(_CORRUPT) from None
        if opened.width * opened.height > MAX_PIXELS or len(self.content) > MAX_BYTES:
            raise UnusableRow(_TOO_LARGE)
        return opened

    def _decoded(self) -> Any:
        opened = self._opened()
        try:
            opened.load()
            opened.getexif()
        except (OSError, ValueError, SyntaxError):  # Pillow reports a broken PNG as the last of these.
            raise UnusableRow(_CORRUPT) from None
        return opened


def pixel_count(data_url: str) -> int:
    """Return an image's size without decoding it."""
    with Image(_content(data_url, NO_FILES))._opened() as opened:
        return opened.width * opened.height


def _content(source: Any, files: Files) -> bytes:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, bytes):
        return source
    if isinstance(source, _pillow().Image):
        source.save(saved := io.BytesIO(), "TIFF" if source.mode == "CMYK" else "PNG", exif=source.getexif())
        return saved.getvalue()
    if not isinstance(source, str | PathLike):
        raise UnusableRow("an image part without its image")
    if (text := fspath(source).strip()).startswith("data:") or _BASE64_FILE.match(text):
        try:
            return base64.b64decode(text.rpartition(",")[2] + "==")  # Some writers leave the padding out.
        except (binascii.Error, ValueError):
            raise UnusableRow(_CORRUPT) from None
    if text.startswith("file://"):
        return files.read(unquote(text.removeprefix("file://")))
    if re.match(r"\w+://", text):
        raise UnusableRow("an image at a remote URL, which is not fetched")
    return files.read(text)


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise DraftsmithError(INSTALL) from None
    return PIL.Image
