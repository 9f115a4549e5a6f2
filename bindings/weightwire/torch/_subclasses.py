"""Tensor subclasses that keep their memory in other tensors, as torchao's do."""

from typing import Any

import torch

#: What float8 training caches beside a master weight. It follows from that weight.
_CACHES = {"_precomputed_scale"}

#: For each subclass, the attribute with its master weight, if it has one. Asking a tensor each time
#: may wait for the GPU.
_masters: dict[type, str | None] = {}


def inner_names(tensor: Any) -> list[str]:
    """The attributes that hold its memory. Empty for a tensor that has its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    return [name for name in tensor.__tensor_flatten__()[0] if name not in _CACHES]


def master_of(tensor: Any) -> torch.Tensor:
    """The tensor inside that has its very values, or else itself."""
    kind = type(tensor)
    if kind not in _masters:
        names = inner_names(tensor)
        inner = getattr(tensor, names[0]) if len(names) == 1 else None
        is_same = inner is not None and (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype)
        _masters[kind] = names[0] if is_same else None
    name = _masters[kind]
    return tensor if name is None else master_of(getattr(tensor, name))
