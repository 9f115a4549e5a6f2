"""Lets Megatron-Core train on CPUs, over Gloo. Call `install` before importing it.

The models, parallel layers, pipeline schedules, gradient buffers and distributed optimizer are
Megatron's own. This only sends what they ask of CUDA to the CPU.
"""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


class _CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.record_stream:
            return None
        if (
            func is torch.Tensor.type and len(args) == 1
        ):  # the optimizer knows dtypes by these names
            return func(*args).replace("torch.", "torch.cuda.")
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def install() -> None:
    cuda: Any = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.is_current_stream_capturing = lambda: False
    cuda.stream = lambda *_, **__: contextlib.nullcontext()
    cuda.get_rng_state, cuda.set_rng_state = lambda *_, **__: torch.get_rng_state(), mock.Mock()
    for name in ("synchronize", "current_stream", "default_stream", "empty_cache"):
        setattr(cuda, name, mock.MagicMock())
    _CudaIsCpu().__enter__()

    from megatron.core.tensor_parallel import random

    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
