"""Build KeOps for CUDA from pip's libraries, and compile our formulas. It needs the mock driver."""

import os
from unittest.mock import patch

import pytest
import torch

from smooth_ot import BackendError, _geomloss, sinkhorn_divergence
from smooth_ot._backends.keops import KeOpsPairs, load_keops, runtime
from smooth_ot._backends.protocol import DISTANCE, Cost
from smooth_ot._estimators.noise import LAWS

from . import call_each_reduction


def settings():
    return [os.environ.get(name) for name in ("CUDA_PATH", "LIBRARY_PATH")]


def log_sum(dim):
    points = torch.zeros(1, 2, dim)
    return KeOpsPairs(points, points, LAWS["laplace"]).log_sum(points[..., 0])


def stop_in_geomloss(*arguments):
    assert os.path.isdir(os.environ["CUDA_PATH"])
    raise KeyboardInterrupt


before = settings()
load_keops()
with patch.object(runtime, "_keops_backend", lambda x: "GPU_1D"):
    call_each_reduction(KeOpsPairs, 1, 3, torch.float32, Cost(DISTANCE), LAWS["gaussian"])
    call_each_reduction(KeOpsPairs, 2, 3, torch.float64, Cost(DISTANCE), LAWS["uniform"])
    log_sum(150)  # where KeOps would turn to its chunked code
    with pytest.raises(BackendError, match="at most 12288 numbers"):
        log_sum(12_288)

# geomloss compiles formulas of its own, and must see pip's toolkit too.
with (
    patch.object(_geomloss, "DENSE_PAIRS", 0),
    patch("geomloss.SamplesLoss.forward", stop_in_geomloss),
    pytest.raises(KeyboardInterrupt),
):
    sinkhorn_divergence(*torch.rand(2, 3, 2), 0.1, backend="geomloss")
assert settings() == before
