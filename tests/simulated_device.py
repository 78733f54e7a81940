"""A second device made of CPU tensors, with CUDA's rules, which counts what a call asks of it.

Triton's kernels run on it in the interpreter. A launch is such a kernel, or a torch operation that
is not a view. A wait is a read by the host, or anything else for which CUDA would synchronise.
"""

from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal")
FREE = ("empty", "new_empty", "detach", "lift_fresh", "_unsafe_view", "scalar_tensor")


class OnDevice(torch.Tensor):
    def __new__(cls, inner):
        shape = inner.shape, inner.stride(), inner.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *shape, dtype=inner.dtype, device=DEVICE)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *call):
        raise RuntimeError("a tensor on the simulated device was used outside it")

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        raise RuntimeError("code for the host got a tensor on the device")


def _unwrap(tree):
    return tree_map_only(OnDevice, lambda tensor: tensor.inner, tree)


class SimulatedDevice(TorchDispatchMode):
    """Inside it, `tensor.to(DEVICE)` and `device=DEVICE` work."""

    def __init__(self, has_float64=True):
        super().__init__()
        self.has_float64, self.kernels, self.operations = has_float64, Counter(), Counter()
        self.reset()

    def reset(self):
        self.waits = self.numbers_read = self.float64_products = 0
        self.kernels.clear()
        self.operations.clear()

    @property
    def launches(self):
        return self.kernels.total() + self.operations.total()

    def __enter__(self):
        def launch(executor, *arguments, run=GridExecutor.__call__, **options):
            if any(type(it) is torch.Tensor for it in arguments):
                raise RuntimeError("a kernel got a tensor on the host")
            self.kernels[executor.fn.__name__] += 1
            with _disable_current_modes():
                run(executor, *_unwrap(arguments), **options)

        def autocasts(kind="cpu", enabled=torch.is_autocast_enabled):
            return enabled("cpu")

        self._patches = ExitStack()
        for change in (
            patch.object(GridExecutor, "__call__", launch),
            patch.object(torch, "is_autocast_enabled", autocasts),
            # It would hide the parts of composite operations, and subclasses have no views in it.
            patch.object(torch, "inference_mode", lambda on=True: torch.set_grad_enabled(not on)),
        ):
            self._patches.enter_context(change)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.overloadpacket.__name__
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        there = [it for it in tensors if isinstance(it, OnDevice)]
        to_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(there)
        if name == "copy_":
            to_device = isinstance(args[0], OnDevice)
        if not there and not to_device:
            return operation(*args, **kwargs)

        if name in ("copy_", "_to_copy"):
            source = args[name == "copy_"]
            blocking = not (kwargs.get("non_blocking") or any(args[2:]))
            self.waits += not to_device or (blocking and not isinstance(source, OnDevice))
            self.numbers_read += source.numel() * (not to_device)
        elif any(it.ndim and not isinstance(it, OnDevice) for it in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        masked = name.startswith("index") and any(it.dtype == torch.bool for it in tensors[1:])
        self.waits += masked or name.startswith(WAITING)
        self.operations[name] += not (operation.is_view or name.startswith(FREE))
        if name.endswith("mm") and args[-1].dtype == torch.float64:
            self.float64_products += min(args[-2].shape[-2], args[-1].shape[-2]) > 1

        kwargs |= {"device": CPU} if kwargs.get("device") else {}
        result = operation(*_unwrap(args), **_unwrap(kwargs))
        in_place = {id(it.inner): it for it in there}

        def wrap(inner):
            if inner.dtype == torch.float64 and not self.has_float64:
                raise TypeError("this device has no float64")
            return in_place[id(inner)] if id(inner) in in_place else OnDevice(inner)

        return tree_map_only(torch.Tensor, wrap, result) if to_device else result
