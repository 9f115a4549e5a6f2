"""Lets Megatron-Core train on CPUs, over Gloo. Call `install` before importing it.

The models, parallel layers, pipeline schedules, gradient buffers and distributed optimizer are
Megatron's own. This sends what they ask of CUDA to the CPU, and supplies two things that Megatron
has only with Transformer Engine: norms under sequence parallelism, and values narrower than keys.
"""

import contextlib
import copy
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

    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel import random

    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    # Its cache is keyed by a CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(
        length, offset
    )
    _allow_sequence_parallel_norms()
    _allow_narrow_values()

    # Without Transformer Engine, these test for instances of what is then no class.
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction

    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


def _allow_sequence_parallel_norms() -> None:
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    plain = WrappedTorchNorm.__new__

    def make(kind: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        without = copy.copy(config)
        without.sequence_parallel = False
        norm: torch.nn.Module = plain(kind, without, *args, **kwargs)
        # Megatron then adds up its gradient over the ranks that share a sequence.
        norm.weight.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = make


def _allow_narrow_values() -> None:
    """Latent attention has them."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    plain = DotProductAttention.__init__

    def init(
        self: Any, *args: Any, v_channels: int = 0, k_channels: int = 0, **kwargs: Any
    ) -> None:
        plain(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels

    DotProductAttention.__init__ = init
