"""Decoding and training on one GPU, compared with the goals, transformers and the GPU's measured limits.

    python -m benchmarks.gpu --json figures.json
    python -m benchmarks.gpu --size tiny

The model has Qwen3-8B's shape and random weights, so nothing is downloaded. It needs a GPU of 80 GB, and ends within
eight minutes. The tiny size runs the same code on any device, to show that it works: its figures mean nothing.
The exit status is 1 if a measurement failed. A missed goal is no failure.
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu.report import Report
from benchmarks.gpu.sizes import SIZES
from benchmarks.gpu.worker import Worker


def has_cuda() -> bool:
    import torch  # Imported here, because a tiny run needs it only in the worker.

    return torch.cuda.is_available()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto", help="CUDA_VISIBLE_DEVICES picks a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures there too")
    given = parser.parse_args()
    if given.size != "tiny" and (given.device == "cpu" or not has_cuda()):
        sys.exit(f"The size {given.size} needs a CUDA GPU. Add --size tiny to run the same code on any device.")
    if given.json and (given.json.is_dir() or not given.json.parent.is_dir()):
        sys.exit(f"Cannot write {given.json}. Give --json a file in a folder that exists.")

    with TemporaryDirectory() as scratch, closing(Worker(SIZES[given.size], given.device, Path(scratch))) as worker:
        report = Report.measure(given.size, worker)
    report.show()
    if given.json:
        given.json.write_text(json.dumps(report.to_json(), indent=2) + "\n")
    sys.exit(int(report.failed))


if __name__ == "__main__":
    main()
