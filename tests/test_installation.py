"""Importing the package, and KeOps on machines where it is missing, broken or busy."""

import os
import re
from pathlib import Path

import pytest

from smooth_ot._backends.cpu import sweeps
from smooth_ot._backends.keops import pip_toolkit
from smooth_ot._compiled.launch import digest
from smooth_ot._solver.advance import advance_to_the_end

from .helpers import ROOT, output_of, start_python

USE_KEOPS = """
import torch, smooth_ot
from smooth_ot._backends import works_on
x, y = torch.zeros(1, 2), torch.tensor([[3.0, 4.0]])
print("auto", float(smooth_ot.sinkhorn_divergence(x, y, 0.1)), works_on(x.device))
try:
    smooth_ot.sinkhorn_divergence(x, y, 0.1, backend="keops")
except smooth_ot.BackendError as error:
    print(error)
"""
PROBE_KEOPS = """
import torch
from smooth_ot._backends import works_on
assert works_on(torch.device("cpu"))
"""


def test_importing_prints_writes_and_loads_nothing(tmp_path):
    code = """
import sys, smooth_ot
assert not {"pykeops", "keopscore", "geomloss", "triton"} & set(sys.modules)
"""
    folders = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "KEOPS_CACHE_FOLDER")}
    assert output_of(start_python("-c", code, env=folders, cwd=tmp_path)) == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "ModuleNotFoundError"),
        ("no compiler", "g++"),
        ("unwritable cache", "NotADirectoryError"),
        ("corrupt cache", "EOFError"),
    ],
)
def test_a_broken_keops_is_named_and_auto_still_works(fault, cause, tmp_path):
    code, env = USE_KEOPS, {"KEOPS_CACHE_FOLDER": str(tmp_path)}
    match fault:
        case "missing":
            code = "import sys; sys.modules['pykeops'] = None" + code
        case "no compiler":
            env |= {"PATH": str(tmp_path), "CXX": ""}
        case "unwritable cache":
            env["KEOPS_CACHE_FOLDER"] = os.path.join(os.devnull, "cache")
        case "corrupt cache":
            output_of(start_python("-c", "import pykeops.torch", env=env))
            pickles = list(Path(tmp_path).rglob("*.pkl"))
            assert pickles
            for pickle in pickles:
                pickle.write_bytes(b"")
    output = output_of(start_python("-c", code, env=env))
    assert "auto 5.0 False" in output
    assert "RuntimeWarning: Large problems on cpu run on torch" in output
    assert cause in output
    assert 'backend="torch"' in output


SMALLEST_PROGRAM = """
import torch
from smooth_ot._estimators.slots import allot_by_weight, new_slots
weights = torch.tensor([[1.0, 0, 3]], dtype=torch.float64)
slots = new_slots(weights, 6)
allot_by_weight(False, 1, 6, weights, slots)
print(slots.owner.tolist())
"""


def test_compiled_code_runs_where_no_cache_can_be_written_and_the_callers_jit_is_off():
    env = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": os.path.join(os.devnull, "cache"),
        "NUMBA_DISABLE_JIT": "1",
    }
    assert output_of(start_python("-c", SMALLEST_PROGRAM, env=env)) == "[[0, 0, 2, 2, 2, 2]]\n"


def test_the_compiled_cache_follows_a_constant_from_another_file(monkeypatch):
    before = digest(advance_to_the_end.body)
    monkeypatch.setattr(sweeps, "ANCHOR", 64)
    assert digest(advance_to_the_end.body) != before


def test_a_system_nvrtc_without_headers_is_no_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr(pip_toolkit, "find_library", lambda name: "libnvrtc.so.13")
    monkeypatch.setattr(pip_toolkit, "ROOT_VARIABLES", ())
    monkeypatch.setattr(pip_toolkit, "ROOTS", [tmp_path])
    assert not pip_toolkit._system_has_toolkit()
    (tmp_path / "include").mkdir()
    (tmp_path / "include/nvrtc.h").touch()
    assert pip_toolkit._system_has_toolkit()


def test_two_processes_may_compile_at_once(tmp_path):
    env = {"KEOPS_CACHE_FOLDER": str(tmp_path)}
    for process in [start_python("-c", PROBE_KEOPS, env=env) for _ in range(2)]:
        output_of(process)
    assert list(tmp_path.rglob("*.so"))


def test_imports_point_only_down_the_layers():
    table = re.findall(
        r"^\| (`.*?) \|", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.MULTILINE
    )
    depth = {name: row for row, cell in enumerate(table) for name in re.findall(r"`(\w+)`", cell)}
    package = ROOT / "src/smooth_ot"
    for path in package.rglob("*.py"):
        top, *below = path.relative_to(package).with_suffix("").parts
        dots = r"\." * (1 + len(below))
        for target in re.findall(rf"from {dots}(\w+)", path.read_text("utf-8")):
            assert top.startswith("__") or depth[target] >= depth[top], (path, target)
