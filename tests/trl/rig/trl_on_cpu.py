"""Lets TRL's asynchronous trainer run on a CPU, with plain attention for FlashAttention."""

import itertools
import types
from typing import Any

import torch
from trl.trainer import async_grpo_trainer


def _packed_attention(query: Any, key: Any, value: Any, **how: Any) -> torch.Tensor:
    """Each sequence's queries are its last tokens."""
    bounds = (itertools.pairwise(how[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    outputs = []
    for queries, keys in zip(*bounds, strict=True):
        own = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        rows, columns = len(own[0]), len(own[1])
        output = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in own),
            torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows),
            scale=how["softmax_scale"],
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def install() -> None:
    kernels = types.SimpleNamespace(flash_attn_varlen_func=_packed_attention)
    async_grpo_trainer._flash_attn = lambda *_: kernels
    async_grpo_trainer.get_peak_flops_per_device = lambda *_, **__: None
