"""A cache of large tensors by key. Each process appends their bytes to its own file, and an index locates them."""

import secrets
import threading
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from draftsmith.distill.arrays import ArrayCache
from draftsmith.files import writing

# A dtype is stored as its position in this tuple.
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.uint8


class TensorCache:
    """Stores tensors under keys, in append-only files. It is thread-safe."""

    def __init__(self, folder: Path) -> None:
        self.index = ArrayCache(folder, "place", np.uint64)
        self._own, self._appending = secrets.randbits(64), threading.Lock()

    def find(self, key: str) -> Tensor | None:
        for place in self.index.find(key):
            file, offset, dtype, rows, width, checksum = place.tolist()
            tensor, path = torch.empty(rows, width, dtype=_DTYPES[dtype], device="cpu"), self._path(file)
            try:
                with path.open("rb") as handle:
                    handle.seek(offset)
                    read = handle.readinto(_bytes(tensor))
            except OSError as error:
                self.index.report(path.name, str(error.strerror))
                continue
            if read == tensor.nbytes and xxh3_64_intdigest(_bytes(tensor)) == checksum:
                return tensor
            self.index.report(path.name, "Some features do not match their checksum")
        return None

    def save(self, key: str, tensor: Tensor) -> None:
        """Save a [rows, width] tensor. It enters the index only once all its bytes are written."""
        content, path = _bytes(tensor.cpu()), self._path(self._own)
        with writing(path), self._appending:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as handle:
                offset = handle.tell()
                handle.write(content)
        place = [self._own, offset, _DTYPES.index(tensor.dtype), *tensor.shape, xxh3_64_intdigest(content)]
        self.index.append(key, np.array(place, np.uint64))

    def _path(self, file: int) -> Path:
        return self.index.folder / f"{file:016x}.bin"


def _bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's bytes, which share its memory if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
