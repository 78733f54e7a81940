"""python -m smooth_ot: try each back end on each kind of device, and say why one does not work."""

import math
from importlib.metadata import version

import torch

from . import sinkhorn_divergence
from ._evaluation.devices import select
from ._evaluation.options import BACKENDS


def verdict(backend: str, device: torch.device) -> str:
    x, y = torch.zeros(1, 2, device=device), torch.tensor([[3.0, 4.0]], device=device)
    try:
        value = sinkhorn_divergence(x, y, 0.1, backend=backend).item()
    except Exception as error:
        return f"does not work: {error}"
    return "works" if math.isclose(value, 5, rel_tol=1e-3) else f"is wrong: {value} in place of 5"


def automatic_choice(device: torch.device) -> str:
    if device.type == "cpu":
        return "numba"
    triton = select("auto", device)[1].triton  # a warning gives the cause if not
    return "triton" if triton else "torch, or KeOps for large problems"


def main() -> None:
    print(f"smooth_ot {version('smooth_ot')}, torch {torch.__version__}. The first run compiles.")
    devices = {torch.device("cpu"): f"{torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[torch.device("cuda", index)] = torch.cuda.get_device_name(index)
    for device, name in devices.items():
        print(f"{device} ({name})", flush=True)
        print(f"  auto picks {automatic_choice(device)}", flush=True)
        for backend in BACKENDS:
            print(f"  {backend} {verdict(backend, device)}", flush=True)
    if len(devices) == 1:
        print("torch sees no CUDA device.")


if __name__ == "__main__":
    main()
