"""Manners for work that takes long: a progress bar, and a refusal of what would take days."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

from tqdm import tqdm

PAIRS_VARIABLE, MAX_PAIRS = "SMOOTH_OT_MAX_PAIRS", 1e13
# A job that ends sooner shows no bar.
QUIET_SECONDS = 2.0

_has_bar = ContextVar("has_bar", default=False)


@contextmanager
def progress_bar(
    label: str, unit: str, total: int | None = None, shown: bool | None = None
) -> Iterator["tqdm[NoReturn]"]:
    """By default, show only on a terminal, once the job proves long, and not inside another bar."""
    hidden = True if shown is None and _has_bar.get() else None if shown is None else not shown
    delay, token = 0 if shown else QUIET_SECONDS, _has_bar.set(True)
    try:
        with tqdm(
            desc=label, unit=unit, total=total, disable=hidden, delay=delay, leave=bool(shown)
        ) as bar:
            yield bar
    finally:
        _has_bar.reset(token)


def refuse_too_many_pairs(pairs: int) -> None:
    """`pairs` counts the pairs of points in all the transport problems of one call."""
    limit = float(os.environ.get(PAIRS_VARIABLE, MAX_PAIRS))
    if pairs > limit:
        raise ValueError(
            f"This call would go over {pairs:.1e} pairs of points many times, which takes days on "
            f"a CPU. The limit is {limit:.0e}. Take a random subsample, or fewer resamples. With a "
            "larger sigma, data of up to three dimensions take linear time. To raise the limit, "
            f"set the environment variable {PAIRS_VARIABLE}."
        )
