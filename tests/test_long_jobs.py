"""The limit on pairs, progress bars, Ctrl-C, and a damaged cache."""

import io
import signal
import sys
import threading

import numba
import pytest
import torch
from numba.core import event

from smooth_ot import _long_jobs, measure, pairwise_distances, sinkhorn, smooth_wasserstein, stats
from smooth_ot._compiled import launch, parallel
from smooth_ot._solver import drive

from .helpers import clouds, output_of, start_python

HUGE_CALLS = """
import resource, psutil, torch, smooth_ot as so
many, few = torch.rand(3_300_000, 8), torch.rand(5, 8)
so.smooth_wasserstein(few, few + 1, 0.1), so.sinkhorn_divergence(few, few + 1, 0.1)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 60,) * 2)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
for call in (
    lambda: so.smooth_wasserstein(many, many + 1, 0.1),
    lambda: so.smooth_wasserstein(many.detach().requires_grad_(), few, 0.1),
    lambda: so.sinkhorn_divergence(few, many, 0.1),
    lambda: so.sinkhorn(many, many + 1, 0.1),
    lambda: so.measure(many, many + 1, 0.1),
    lambda: so.pairwise_distances(torch.rand(500, 10_000, 8), 0.1),
    lambda: so.stats.two_sample_test(many[:200_000], many[-200_000:], 0.1),
):
    try:
        call()
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_too_many_pairs_are_refused_within_caps_on_memory_and_time():
    assert output_of(start_python("-c", HUGE_CALLS)).count("SMOOTH_OT_MAX_PAIRS") == 7


def test_the_limit_can_be_moved_and_spares_the_line(monkeypatch):
    x, y = clouds(dim=8)
    monkeypatch.setenv("SMOOTH_OT_MAX_PAIRS", "299")
    with pytest.raises(ValueError, match="subsample"):
        sinkhorn(x, y, 0.1)
    assert smooth_wasserstein(x[:, 0], x[:, 0] + 1, 0.1).item() == pytest.approx(1)
    monkeypatch.setenv("SMOOTH_OT_MAX_PAIRS", "300")
    assert sinkhorn(x, y, 0.1).converged


@pytest.mark.parametrize(
    ("call", "label"),
    [
        (lambda x, y: sinkhorn(x, y, 0.1), "Sinkhorn"),
        (lambda x, y: measure(x, y, 0.1), "measure"),
        (lambda x, y: pairwise_distances([x, y, x + 1], 0.1), "pairwise_distances"),
        (lambda x, y: stats.two_sample_test(x, y, 0.1, n_resamples=9), "Permuting"),
    ],
)
@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_job_shows_one_bar_and_only_on_a_terminal(call, label, terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_long_jobs, "QUIET_SECONDS", 0)
    monkeypatch.setattr(drive, "PAIRS_PER_LAUNCH", 1)
    call(*clouds(dim=8))
    assert (label in screen.getvalue()) == terminal
    assert "\n" not in screen.getvalue()  # a bar inside another would take a second line


def count_tasks(task, out):
    out[task] += task


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def run(loop):
    out = torch.zeros(5, device="cpu")
    loop(5, 3 * launch.WORK_PER_LAUNCH, out)  # so much work goes in several launches
    return out.tolist()


@pytest.mark.usefixtures("own_cache")
def test_ctrl_c_ends_a_compile_that_would_not_notice_it():
    interrupted = threading.Event()

    class Deaf(event.Listener):
        def on_start(self, _):
            if not interrupted.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(60)

        def on_end(self, _):
            pass

    loop = parallel(count_tasks)
    with event.install_listener("numba:compile", Deaf()):
        with pytest.raises(KeyboardInterrupt):
            run(loop)
        compilers = [it for it in threading.enumerate() if it.name == "smooth_ot compiler"]
        interrupted.set()
        assert compilers
        compilers[0].join()
    assert run(loop) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_emptied_cache_file_is_compiled_again(own_cache, suffix):
    run(parallel(count_tasks))
    (file,) = own_cache.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert run(parallel(count_tasks)) == [0, 1, 2, 3, 4]
    assert file.stat().st_size
