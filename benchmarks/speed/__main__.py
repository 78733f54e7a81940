"""Time smooth_ot beside its peers, and write speed.json, speed.md and speed.png."""

import argparse
import json
import platform
import time
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import torch

from smooth_ot import BackendError, sinkhorn_divergence, smooth_wasserstein
from smooth_ot._backends.keops import load_keops

from . import backends, calls, data, divergence, images, large, options, peers, report, step

# For each mode, the sections. A size comes with how many cells of each dimension to run.
MODES = {
    "full": {
        "step": partial(
            step.run, dict.fromkeys((50, 64, 200, 600, 1500), 6), budget=0.1, dims=data.PATCHES
        ),
        "batches": partial(step.batches, [(32, 50), (16, 128)], data.PATCHES, budget=0.2),
        "wide": partial(step.run, {64: 6, 256: 6, 1024: 6}, budget=0.1, wide=[True]),
        "large": partial(step.run, {4096: 2}, budget=0.1),
        "divergence": partial(divergence.run, {64: 3, 256: 3, 1024: 1}, budget=0.1),
        "squared": partial(
            divergence.run,
            {128: 2, 512: 2, 1500: 1},
            budget=0.1,
            p=2,
            batches=(16, 48, 128),
        ),
        "images": partial(images.run, 512, budget=1),
        "spheres": partial(large.spheres, [10**5, 10**6], budget=1),
        "streamed": partial(large.streamed, 50_000, budget=1),
        "batch": partial(options.batch, budget=0.5),
        "options": partial(options.options, [256, 1024], budget=0.2),
        "calls": partial(calls.run, [(90, 7), (3000, 20)], budget=0.1),
    },
    "quick": {
        "step": partial(step.run, {64: 3, 256: 3, 1000: 1}, budget=0.05),
        "divergence": partial(divergence.run, {256: 1}, budget=0.05),
        "spheres": partial(large.spheres, [10**4, 10**5], budget=0.05),
        "batch": partial(options.batch, budget=0.05),
        "options": partial(options.options, [256], budget=0.05),
    },
    "gpu": {
        "backends": partial(backends.calls, [256, 1024, 4096, 20_000], budget=0.05),
        "reductions": partial(backends.reductions, 10_000, budget=0.02),
        "spheres": partial(large.spheres, [10**5, 10**6], budget=0.1),
        "batch": partial(options.batch, budget=0.05),
        "step": partial(
            step.run, {256: 3, 1024: 3, 4096: 2, 16384: 1, 10**5: 1, 10**6: 1}, budget=0.05
        ),
    },
    "small": {
        "backends": partial(backends.calls, [40], budget=0),
        "reductions": partial(backends.reductions, 40, budget=0),
        "step": partial(step.run, {40: 1}, budget=0),
    },
}


def compile_ours(device):
    """Reach each of our compiled loops once, so that no timed call has to."""
    shapes = (50, 2), (2000, 2), (50, 3), (20_000, 3), (50, 8), (50, 64)
    for shape, dtype in product(shapes, (torch.float32, torch.float64)):
        x, y = torch.rand(2, *shape, dtype=dtype, device=device)
        smooth_wasserstein(x.requires_grad_(), y, 0.3)
        sinkhorn_divergence(x[:50], y[:50], 0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, default="full")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", metavar="SECTION")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    name = torch.cuda.get_device_name() if args.device.type == "cuda" else platform.machine()
    machine = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}."
    for peer in peers.PACKAGES:
        machine += "" if peers.installed(peer) else f" {peer} is not installed, and is skipped."
    compile_ours(args.device)
    with suppress(BackendError):  # before geomloss imports it, so that it sees pip's CUDA
        load_keops()
    results = {"machine": machine, "sections": {}}
    for section, run in MODES[args.mode].items():
        if args.only and section not in args.only:
            continue
        start, rows = time.perf_counter(), results["sections"].setdefault(section, [])
        for row in run(device=args.device):  # what is done stays, if the run is stopped
            rows.append(row)
            (args.out / "speed.json").write_text(json.dumps(results, indent=1))
            (args.out / "speed.md").write_text(report.markdown(results))
        print(f"{section}: {time.perf_counter() - start:.0f} s", flush=True)
    if report.TITLES.keys() & results["sections"].keys():
        report.plot(results, args.out / "speed.png")
    print(report.markdown(results))


if __name__ == "__main__":
    main()
