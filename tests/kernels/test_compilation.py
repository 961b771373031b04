import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[80, 90], ids=["A100", "H100"])
def launches(request, tmp_path_factory):
    """In another process, because Triton chooses between its interpreter and its compiler when it is imported."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", str(request.param)],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_every_kernel_compiles_and_fits_a_consumer_cards_shared_memory(launches):
    kernels = {"_attend", "_merge_splits", "_store", "_add_rms_norm", "_rotate", "_swiglu"}
    assert {launch["kernel"] for launch in launches} == kernels
    assert [launch for launch in launches if launch["shared"] > 99 * 1024] == []


def test_other_sizes_of_tree_batch_and_table_need_no_new_compilation(launches):
    trees = [launch for launch in launches if (launch["work"], launch["kernel"]) == ("qwen3 trees", "_attend")]
    assert len(trees) > 1
    assert len({launch["variant"] for launch in trees}) == 1
