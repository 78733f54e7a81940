"""Programs that compile our GPU code without a GPU. test_cross_compiling.py runs them."""

import torch

from smooth_ot._backends.protocol import ANY_REQUEST, Band, new_exchange


def call_each_reduction(pairs_of, problems, dim, dtype, cost, law):
    """The results may be garbage, so none feeds the next."""
    x, y = torch.zeros(problems, 96, dim, dtype=dtype), torch.ones(problems, 80, dim, dtype=dtype)
    v, one = torch.ones(problems, 80).double(), torch.ones(problems, 1).double()
    kernel = pairs_of(x, y, cost).kernel(new_exchange(v, 96, 80), dtype)
    kernel.serve(ANY_REQUEST)
    kernel.lengths(v, Band(one, one))
    kernel.apply(v, y)
    kernel.directions(v)
    kernel.draw(v, Band(one, one), 0 * one.long(), 0 * one)
    pairs_of(x, y, law).log_sum(v.to(dtype))
    pairs_of(x, y, law).mean(v.to(dtype), y)
