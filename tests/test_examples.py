"""The examples, and the code in the docs, run as users would run them."""

import re
import runpy
import socket
from importlib.util import find_spec

import pytest
from matplotlib.image import imread

from .helpers import ROOT, output_of, start_python


@pytest.mark.usefixtures("few_draws")
def test_the_demo_writes_its_picture_and_has_the_same_losses_on_triton(
    tmp_path, monkeypatch, capsys
):
    def losses(backend):
        options = f"--steps 3 --batch 12 --backend {backend} --output".split()
        monkeypatch.setattr("sys.argv", ["digits.py", *options, str(tmp_path / "digits.png")])
        runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
        output = capsys.readouterr().out
        return [float(loss) for loss in re.search(r"from (\S+) to (\S+)\. ", output).groups()]

    expected = losses("numba")
    assert imread(tmp_path / "digits.png").std() > 0.1
    if find_spec("triton"):
        assert losses("triton") == pytest.approx(expected, rel=2e-3)


def test_the_distributed_example_fits_its_target_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = output_of(
        start_python("-m", "torch.distributed.run", *launch, "examples/distributed.py")
    )
    assert float(re.search(r"mean (\S+)", output)[1]) == pytest.approx(2, abs=0.2)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "options", "is_good"),
    [
        ("gradient_flow", {"steps": 200}, lambda distance: distance < 0.05),
        ("large_cloud", {"steps": 100, "points": 5000}, lambda error: error < 0.1),
        ("registration", {"steps": 80}, lambda degrees: degrees < 3),
        ("colour_transfer", {"points": 300}, lambda gap: gap < 0.03),
        ("flow_matching", {"steps": 300}, lambda distance: distance < 0.3),
        ("known_noise", {"steps": 60}, lambda error: error < 0.06),
        ("adaptation", {}, lambda accuracy: accuracy > 0.99),
        ("smooth_wgan", {"steps": 150}, lambda distance: distance < 0.4),
        ("mixture", {"steps": 80, "sizes": (30, 960), "repeats": 2}, lambda slope: slope < -0.25),
        ("drift", {"steps": 19}, lambda pvalues: max(pvalues[-3:]) == 0.05 < max(pvalues[:5])),
        ("lightning_module", {"steps": 120}, lambda distance: distance < 0.25),
    ],
)
def test_an_example_does_its_job_and_draws_it(tmp_path, name, options, is_good):
    main = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]
    assert is_good(main(output=tmp_path / "picture.png", **options))
    assert imread(tmp_path / "picture.png").std() > 0.02


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_the_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
