"""Random numbers, picks by weight and medians, inside programs. Each device gives the same."""

from ._compiled import helper
from ._compiled.primitives import (
    BLOCK,
    Block,
    Pointer,
    Values,
    block,
    exp,
    gather,
    indices,
    integer,
    load,
    real,
    running_total,
    store,
    total,
    where,
)

# Far from simple fractions, so that rounding errors do not decide how equal shares are split.
OFFSET = 0.381966
LAST_INDEX = 2**40 - 1  # of a stream of random numbers
# SplitMix64's multipliers (Steele, Lea and Flood, 2014), as signed numbers.
_GOLDEN, _FIRST_MIX, _SECOND_MIX = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@helper
def random_uniform(seed: int, stream: int, index: Values) -> Values:
    """Hash the three to a number in [0, 1). With no state, any thread can draw any number."""
    bits = (seed ^ (integer(stream) << 40) ^ integer(index)) * _GOLDEN
    # The masks make the shifts unsigned.
    bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * _FIRST_MIX
    bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * _SECOND_MIX
    return real((bits >> 11) & 0x1FFFFFFFFFFFFF) / 2.0**53


@helper
def row_total(values: Pointer, problem: int, size: int) -> float:
    result = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        result += total(load(values, j), j)
    return result


@helper
def accumulate(values: Pointer, out: Pointer, problem: int, size: int) -> float:
    """Store a row's running totals, and return the last."""
    passed = real(0)
    for start in range(0, size, BLOCK):
        j = block(problem, size, start)
        terms = load(values, j)
        store(out, j, passed + running_total(terms, j))
        passed += total(terms, j)
    return passed


@helper
def search(ends: Pointer, problem: int, size: int, levels: Values, start: int, j: Block) -> Values:
    """Return the first point whose running total in `ends` is above each level, or else the last.

    Its index runs through the batch. The bisection has no branch to mispredict.
    """
    found, span = problem * size + 0 * indices(start), size
    while span > 1:
        half = span // 2
        found += where(gather(ends, found + (half - 1), j) <= levels, half, 0)
        span -= half
    return found


@helper
def median(
    values: Pointer, counted: Pointer, row: int, size: int, largest: float, steps: int
) -> float:
    """Bisect for the log of the median of a row's values, of those where `counted` is not 0.

    The result is up to a factor of exp(40 / 2^steps) too small, and at least exp(-40) `largest`.
    """
    below, stride = real(-40), real(20)
    for _ in range(steps):
        level, votes = largest * exp(below + stride), real(0)
        for start in range(0, size, BLOCK):
            j = block(row, size, start)
            vote = where(load(values, j) > level, 1.0, -1.0)
            votes += total(where(load(counted, j) != 0, vote, 0.0), j)
        below = where(votes > 0, below + stride, below)
        stride /= 2
    return largest * exp(below)
