"""Removes the files that servers wrote for one trainer process. As a script, it does so once that process has ended.

It imports only the standard library, so that it starts at once and takes almost no memory.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

FINISHED = b"finished"
_LINGER_SECONDS, _PAUSE_SECONDS = 60, 0.25


def sweep(folder: Path, mark: str) -> None:
    """Remove the files whose names contain `mark`."""
    for file in folder.glob(f"*{mark}*"):
        with suppress(OSError):
            file.unlink()


def main(folder: Path, mark: str) -> None:
    if sys.stdin.buffer.read() == FINISHED:
        return
    # vLLM aborts the requests of a client that is gone, and still writes their files a little later.
    end = time.monotonic() + _LINGER_SECONDS
    while time.monotonic() < end and folder.is_dir():
        sweep(folder, mark)
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
