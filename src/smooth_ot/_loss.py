"""The loss as a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._api.functional import REDUCTIONS, smooth_wasserstein
from ._evaluation.options import Options, check_choice
from ._inputs import WITHOUT_FLOAT64, ArrayLike, check_sigma


class SmoothWassersteinLoss(nn.Module):
    """The Gaussian-smoothed 1-Wasserstein distance between two clouds of points.

    The arguments are those of `smooth_wasserstein`. `sigma` is a buffer, or a parameter if it is
    given as one, so it is in the `state_dict`. Assign to it to follow a schedule.

    Example:
        >>> criterion = SmoothWassersteinLoss(sigma=0.1)
        >>> criterion(generator(z), real).backward()
    """

    sigma: Tensor
    noise: str = "gaussian"

    def __init__(
        self,
        sigma: float | Tensor,
        *,
        estimator: str = "auto",
        draws: int = 1,
        blur: float | None = None,
        tol: float | None = None,
        reach: float | None = None,
        split: bool = False,
        noise: str = "gaussian",
        batched: bool | None = None,
        reduction: str = "mean",
        backend: str = "auto",
        generator: torch.Generator | None = None,
        process_group: dist.ProcessGroup | None = None,
    ):
        super().__init__()
        # Bad options should fail here, and not in the first training step.
        Options(estimator, draws, blur, tol, reach, backend, noise, process_group)
        check_choice("reduction", reduction, REDUCTIONS)
        # The meta device holds no numbers, so a fixed sigma stays off it.
        device = "cpu" if torch.get_default_device().type == "meta" else None
        self.register_buffer("sigma", torch.zeros((), dtype=torch.float64, device=device))
        self.sigma = sigma  # type: ignore[assignment]
        if not self.sigma.is_meta:
            check_sigma(*self.sigma.flatten().tolist())
        self.estimator, self.draws, self.blur, self.tol = estimator, draws, blur, tol
        self.reach, self.split, self.batched, self.reduction = reach, split, batched, reduction
        self.noise, self.backend = noise, backend
        self.generator, self.process_group = generator, process_group

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sigma" and not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=self.sigma.dtype, device=self.sigma.device)
        elif name == "sigma" and not value.is_floating_point():  # or it would round the next one
            value = value.to(self.sigma.dtype)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A fixed sigma follows the module to a device, but is not rounded to its dtype."""
        fixed = self._buffers.get("sigma")
        if fixed is None or fixed.is_meta:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        device = fn(fixed.new_empty(0, dtype=torch.float32)).device
        self.sigma = (fixed.float() if device.type in WITHOUT_FLOAT64 else fixed).to(device)
        return self

    def forward(
        self,
        x: ArrayLike,
        y: ArrayLike,
        x_weights: ArrayLike | None = None,
        y_weights: ArrayLike | None = None,
    ) -> Tensor:
        return smooth_wasserstein(
            x,
            y,
            self.sigma,
            x_weights=x_weights,
            y_weights=y_weights,
            estimator=self.estimator,
            draws=self.draws,
            blur=self.blur,
            tol=self.tol,
            reach=self.reach,
            split=self.split,
            noise=self.noise,
            batched=self.batched,
            reduction=self.reduction,
            backend=self.backend,
            generator=self.generator,
            process_group=self.process_group,
        )

    def extra_repr(self) -> str:
        return f"sigma={self.sigma.tolist()}, estimator={self.estimator!r}"
