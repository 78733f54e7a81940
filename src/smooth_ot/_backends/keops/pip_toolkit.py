"""Showing KeOps the CUDA libraries that pip installs with torch, through its own settings.

KeOps wants a toolkit: `libnvrtc.so` and `libcudart.so` where the linker finds them, and one folder
of headers. pip's files have versioned names, the `crt` headers come with Triton, and the `nv` ones
with nvidia-cuda-cccl. A tree of links in KeOps's cache brings them together.
"""

import ctypes
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from functools import cache
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = "libnvrtc", "libcudart"
# Where KeOps looks for a toolkit's headers.
ROOT_VARIABLES = "CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"
ROOTS = "/usr/local/cuda", "/opt/cuda", "/usr"


@contextmanager
def in_use(cache_folder: Path) -> Iterator[None]:
    """Point KeOps and g++ at the tree for a while, unless the system has a toolkit."""
    tree = _tree(cache_folder)
    if tree is None:
        yield
        return
    libraries = os.pathsep.join(filter(None, [str(tree / "lib"), os.environ.get("LIBRARY_PATH")]))
    settings = {"CUDA_PATH": str(tree), "LIBRARY_PATH": libraries}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def remedy(cache_folder: Path) -> str:
    if (tree := _tree(cache_folder)) is None:
        return "Install the CUDA toolkit, and set CUDA_PATH to it."
    return f"Start Python with CUDA_PATH={tree} and with {tree / 'lib'} on LD_LIBRARY_PATH."


@cache
def _tree(cache_folder: Path) -> Path | None:
    libraries = {name: _in_package("nvidia", f"*/lib/{name}.so.*") for name in LIBRARIES}
    if not all(libraries.values()) or _system_has_toolkit():
        return None
    headers = _in_package("triton", "backends/nvidia/include/crt") + _in_package(
        "nvidia", "*/include/nv"
    )
    links = {f"include/{path.name}": path for path in headers}
    for name, (library, *_) in libraries.items():
        links |= {f"lib/{name}.so": library, f"lib/{library.name}": library}
        links |= {f"include/{path.name}": path for path in library.parents[1].glob("include/*")}
    # The driver may lack its unversioned name too.
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        mapped = Path("/proc/self/maps").read_text().split()
        links["lib/libcuda.so"] = Path(next(path for path in mapped if "/libcuda.so" in path))
    # NVRTC opens its builtins by name, and KeOps opens these by name: all must be loaded already.
    builtins = libraries["libnvrtc"][0].parent.glob("libnvrtc-builtins.so.*")
    links |= {f"lib/{path.name}": path for path in builtins}
    for name, path in links.items():
        if name.startswith("lib/"):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    tree = cache_folder / f"smooth_ot-cuda-{zlib.crc32(repr(sorted(links.items())).encode()):08x}"
    for name, path in links.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (tree / name).symlink_to(path)
    return tree


def _system_has_toolkit() -> bool:
    """A runtime-only installation, as in many containers, has the library but not its headers."""
    roots = filter(None, [*map(os.environ.get, ROOT_VARIABLES), *ROOTS])
    has_headers = any(Path(root, "include/nvrtc.h").is_file() for root in roots)
    return has_headers and bool(find_library("nvrtc"))


def _in_package(package: str, pattern: str) -> list[Path]:
    spec = find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]
