"""The examples, and the code in the docs, run as users would run them."""

import re
import socket

import pytest
from matplotlib.image import imread

from .helpers import ROOT, output_of, start_python


def test_the_demo_writes_its_picture(tmp_path):
    output_of(start_python(ROOT / "examples/digits.py", "--steps", 5, cwd=tmp_path))
    assert imread(tmp_path / "digits.png").std() > 0.1


def test_the_distributed_example_fits_its_target_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = output_of(
        start_python("-m", "torch.distributed.run", *launch, "examples/distributed.py")
    )
    assert float(re.search(r"mean (\S+)", output)[1]) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/training.md"])
def test_the_code_in_the_docs_runs(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    exec("\n".join(blocks), {})
