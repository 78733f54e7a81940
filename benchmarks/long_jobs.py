"""Awkward inputs beside ordinary ones, memory, compiling, and how soon Ctrl-C is answered."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time

import torch

from smooth_ot import smooth_wasserstein

from .speed.measure import side_by_side

CPU = torch.device("cpu")
START = "import time, torch, smooth_ot as so\n"
# Each is interrupted after it has run for so many seconds.
LONG_CALLS = {
    "a compile": ("so.smooth_wasserstein(*torch.rand(2, 99, 8), 0.1)", 4),
    "200,000 points in 64-D": ("so.smooth_wasserstein(*torch.rand(2, 200_000, 64), 0.1)", 4),
    "W1 for 15,000 points": ("so.smooth_wasserstein(*torch.rand(2, 15_000, 2), 0)", 4),
    "measure": ("so.measure(*torch.rand(2, 20_000, 16), 0.1)", 6),
    "two_sample_test": ("so.stats.two_sample_test(*torch.rand(2, 9000, 16), 0.3)", 4),
    "pairwise_distances": ("so.pairwise_distances(torch.rand(300, 500, 16), 0.1)", 4),
}
CALLS = {
    "smooth_wasserstein": "so.smooth_wasserstein(x, y, 0.1).backward()",
    "sinkhorn_divergence": "so.sinkhorn_divergence(x, y, 0.3).backward()",
    "sinkhorn, transform": "so.sinkhorn(x, y, 0.5, p=2).transform(x)",
    "pairwise_distances": "so.pairwise_distances([x, y], 0.1)",
    "suggest_sigma, 200 clouds": "so.suggest_sigma(x[: n // 10].repeat(200, 1, 1), batched=True)",
}


def python(code, **env):
    command = [sys.executable, "-c", START + code]
    return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)


def awkward():
    torch.manual_seed(0)
    words, a, b = torch.randn(16_000, 50), torch.zeros(16_000), torch.zeros(16_000)
    a[:10], b[100:112] = 1, 1
    learned, normal = a.clone().requires_grad_(), torch.randn(2, 10_000, 8)
    cauchy, (x, y) = torch.empty(2, 10_000, 2).cauchy_(), torch.randn(2, 2048, 2)
    loss = smooth_wasserstein
    calls = {
        "10 and 12 words alone": lambda: loss(words[:10], words[100:112], 0.1),
        "The same among 16,000": lambda: loss(words, words, 0.1, x_weights=a, y_weights=b),
        "With a gradient in 16,000 weights": lambda: loss(
            words, words, 0.1, x_weights=learned, y_weights=b
        ).backward(),
        "10,000 normal points in 8-D, σ = 0.2": lambda: loss(*normal, 0.2),
        "10,000 Cauchy points in the plane, σ = 0.2": lambda: loss(*cauchy, 0.2),
        "2,048 normal points in the plane, σ = 0": lambda: loss(x, y, 0),
        "Their copy with a jitter of 0.001": lambda: loss(x, x + 0.001 * y, 0),
        "Their copy with a jitter of 0.03": lambda: loss(x, x + 0.03 * y, 0),
    }
    for call in calls.values():
        call()
    for name, timing in side_by_side(calls, CPU, 0.2).items():
        print(f"{name}: {1e3 * timing.seconds:,.1f} ms", flush=True)


def memory():
    """The caches of pairs, which stop at 2 GiB, are turned off to show what else grows."""
    for name, call in CALLS.items():
        code = f"""
from benchmarks.speed.measure import watched
so._backends.protocol.CACHE_BYTES = 0
for n in (100, 3000, 30_000):
    x, y = torch.rand(n, 16, requires_grad=True), torch.rand(n, 16) + 0.1
    print(round(watched(lambda: {call}, x.device)[2] / 1e6))
"""
        _, usual, large = python(code).communicate()[0].split()
        print(f"{name}: {usual} MB at 3,000 points, and {large} MB at 30,000", flush=True)


def compiling():
    code = """
for name, dim, sigma, dtype in (
    ("The first call", 64, 0.1, torch.float32),
    ("Then with particles", 64, 0.4, torch.float32),
    ("Then the wide route", 64, 2.0, torch.float32),
    ("Then the grid", 2, 0.1, torch.float32),
    ("Then in float64", 64, 0.1, torch.float64),
):
    (x, y), start = torch.rand(2, 256, dim, dtype=dtype), time.perf_counter()
    so.smooth_wasserstein(x.requires_grad_(), y, sigma, split=True).backward()
    print(f"{name}: {time.perf_counter() - start:.1f} s")
"""
    with tempfile.TemporaryDirectory() as cache:
        print(python(code, NUMBA_CACHE_DIR=cache).communicate()[0])
        print("In the next process:\n" + python(code, NUMBA_CACHE_DIR=cache).communicate()[0])


def interrupts():
    for name, (call, seconds) in LONG_CALLS.items():
        code = f"print(flush=True)\ntry: {call}\nexcept KeyboardInterrupt: print(time.time())"
        with tempfile.TemporaryDirectory() as cache:
            process = python(code, **({"NUMBA_CACHE_DIR": cache} if "compile" in name else {}))
            process.stdout.readline()
            time.sleep(seconds)
            process.send_signal(signal.SIGINT)
            sent, answered = time.time(), float(process.communicate()[0])
        print(f"Ctrl-C in {name}: answered in {answered - sent:.2f} s", flush=True)


def main():
    sections = {it.__name__: it for it in (awkward, memory, compiling, interrupts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    for name in parser.parse_args().only:
        sections[name]()


if __name__ == "__main__":
    main()
