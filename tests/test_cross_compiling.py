"""Our GPU code compiles for real cards, with what pip installs and no GPU."""

import os
import subprocess
from ctypes.util import find_library
from importlib.util import find_spec

import pytest

from .helpers import output_of, start_python

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is only for Linux")

REDUCTIONS = {"store_costs", "serve_rows", "serve_columns", "lengths", "draw", "apply"}
REDUCTIONS |= {"directions", "log_sum_and_mean"}

# A driver with one H100 that runs nothing. Attributes 75 and 76 are the compute capability.
MOCK_DRIVER = """
int cuGetExportTable() { return 1; }  /* or NVRTC would use the driver's cache */
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) {
    *value = name == 75 ? 9 : name == 76 ? 0 : name == 8 ? 49152 : 1024;
    return 0;
}
"""
IDLE_CALLS = """Init GetErrorName CtxGetCurrent CtxPushCurrent_v2 CtxSynchronize
DevicePrimaryCtxRetain DevicePrimaryCtxRelease_v2 ModuleLoadDataEx ModuleUnload ModuleGetFunction
LaunchKernel MemAlloc_v2 MemFree_v2 MemcpyHtoD_v2 MemcpyDtoH_v2 MemcpyDtoD_v2
PointerGetAttribute"""


# Each target takes most of a minute. sm_80 gets the same tensor-core instructions as sm_90.
@pytest.mark.parametrize("target", ["75", "90 --all", "120"] + ["80"] * ("ALL_GPUS" in os.environ))
def test_every_triton_kernel_and_program_compiles(target):
    program = "-m", "tests.cross_compile.triton_kernels", *target.split()
    env = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # which only takes time
    lines = output_of(start_python(*program, env=env)).splitlines()
    names = {line.split()[0] for line in lines}
    assert names > REDUCTIONS | {"advance_once", "advance_to_the_end"}
    assert not [line for line in lines if "wgmma=True" in line]  # which ptxas can miscompile
    if "--all" in target:
        assert {line.split()[0] for line in lines if "tensor_cores=True" in line} >= REDUCTIONS
    if target != "75":  # with no tensor cores for float32, its products need more registers
        assert not {line.split()[0] for line in lines if " stack=0 " not in line} & REDUCTIONS


@pytest.mark.skipif(bool(find_library("cuda")), reason="with a real driver, the suite runs KeOps")
def test_keops_finds_pips_nvrtc_and_compiles_our_formulas_for_sm_90(tmp_path):
    source = MOCK_DRIVER + "".join(
        f"int cu{name}() {{ return 0; }}\n" for name in IDLE_CALLS.split()
    )
    build = (
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc",
        "-",
        "-o",
        tmp_path / "libcuda.so.1",
    )
    subprocess.run(build, input=source, text=True, check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "KEOPS_CACHE_FOLDER": str(tmp_path / "cache")}
    output = output_of(start_python("-m", "tests.cross_compile.keops_formulas", env=env))
    cubins = list(tmp_path.rglob("cubin_*"))
    assert len(cubins) == output.count("Generating code") >= 12
    assert all(b"sm_90" in cubin.read_bytes() for cubin in cubins)
