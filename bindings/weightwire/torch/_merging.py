"""Adds PEFT's adapters to copies of their base weights. The base itself is never written."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from weightwire.torch import _lora
from weightwire.torch._boxes import Box, local_part, whole
from weightwire.torch._entry import Entry
from weightwire.torch._tracing import box_of

_PLAIN_FACTORS = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"}

#: Gives a module's parameter, however that is sharded.
Read = Callable[[Any, str], Any]


class _LowRank(NamedTuple):
    """scaling * left @ right. For a stack of experts, both have a first dimension too."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    def add_to(self, total: torch.Tensor, offset: tuple[int, ...]) -> torch.Tensor:
        *expert, row, column = offset
        left, right = self.left[tuple(expert)], self.right[tuple(expert)]
        part = left[row : row + total.shape[0]] @ right[:, column : column + total.shape[1]]
        return part.mul_(self.scaling).add_(total)


class _Convolution(NamedTuple):
    """The same for a kernel, which `right` has after its first dimension."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    def add_to(self, total: torch.Tensor, offset: tuple[int, ...]) -> torch.Tensor:
        rows = self.left[offset[0] : offset[0] + len(total)].flatten(1)
        kernels = box_of(self.right, (0, *offset[1:]), (len(self.right), *total.shape[1:]))
        return torch.tensordot(rows, kernels, dims=1).mul_(self.scaling).add_(total)


class _Rows(NamedTuple):
    """Trainable tokens, whose `values` take the place of the rows at `indices`."""

    indices: list[int]
    values: torch.Tensor

    def add_to(self, total: torch.Tensor, offset: tuple[int, ...]) -> torch.Tensor:
        (row, column), (rows, columns) = offset, total.shape
        own = [i for i, index in enumerate(self.indices) if row <= index < row + rows]
        total = total.clone()
        total[[self.indices[i] - row for i in own]] = self.values[own, column : column + columns]
        return total


_Term = _LowRank | _Convolution | _Rows


def obstacle(entry: Entry) -> str | None:
    """Why its adapters cannot be merged into it."""
    if entry.is_quantized or not entry.dtype.is_floating_point or entry.dtype.itemsize < 2:
        return (
            f"cannot merge the adapter of {entry.name!r}, which is quantised; pass "
            'lora="adapters", or dequantize=True for an engine that is not quantised'
        )
    for layer in filter(_lora.is_lora, entry.layers):
        if (
            getattr(layer, "lora_variant", None)
            or any(getattr(layer, "lora_bias", {}).values())
            or any(set(_lora.factors(layer, each)) - _PLAIN_FACTORS for each in layer.scaling)
            or not (len(entry.shape) == 2 or _is_stack(entry) or _is_plain_convolution(entry.owner))
        ):
            return (
                f"cannot merge the adapter of {entry.name!r}: only plain LoRA on a matrix, a stack "
                'of experts or a convolution can be merged; pass lora="adapters"'
            )
    return None


@torch.no_grad()
def merge(entry: Entry, read: Read, sources: list[Box], outputs: list[Box]) -> None:
    """Computes in float32, and rounds once. Collective, if the factors are sharded."""
    device = outputs[0].tensor.device if outputs else "cpu"

    def gathered(module: Any, key: str) -> torch.Tensor:
        return whole(read(module, key)).to(device, torch.float32)

    terms = _terms(entry, gathered)
    for source, output in zip(sources, outputs, strict=True):
        # One expert at a time, so that no stack is ever held in float32.
        matrices = [(source.tensor, output.tensor, source.offset)]
        if _is_stack(entry):
            first, *corner = source.offset
            pairs = enumerate(zip(source.tensor, output.tensor, strict=True), first)
            matrices = [(base, result, (expert, *corner)) for expert, (base, result) in pairs]
        with torch.autocast(output.tensor.device.type, enabled=False):
            for base, result, offset in matrices:
                total = base.to(device, torch.float32)
                for term in terms:
                    total = term.add_to(total, offset)
                result.copy_(total)


def identity(entry: Entry, read: Read) -> Hashable:
    """Equal for weights that are tied and have tied adapters, and so are still tied once merged."""

    def describe(value: object) -> Hashable:
        if isinstance(value, torch.Tensor):
            return value.data_ptr(), value.shape, value.stride()
        return tuple(value) if isinstance(value, list) else value

    def stand_in(module: Any, key: str) -> torch.Tensor:
        """Its local part, which is enough to tell one factor from another."""
        return torch.atleast_2d(local_part(read(module, key)).detach())

    if entry.is_copy or len(entry.shape) != 2:
        return entry
    terms = _terms(entry, stand_in)
    return describe(local_part(entry.current())), *(tuple(map(describe, term)) for term in terms)


def _is_stack(entry: Entry) -> bool:
    return len(entry.shape) == 3 and hasattr(entry.layers[0], "parameter_name")


def _is_plain_convolution(module: Any) -> bool:
    return (
        isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)
        and module.groups == 1
    )


def _terms(entry: Entry, get: Callable[[Any, str], torch.Tensor]) -> list[_Term]:
    return [
        _term(layer, adapter, _is_stack(entry), get)
        for layer in entry.layers
        for adapter in _lora.adapters_in_effect(layer)
    ]


def _term(
    layer: Any, adapter: str, is_stack: bool, get: Callable[[Any, str], torch.Tensor]
) -> _Term:
    if _lora.is_trainable_tokens(layer):
        return _Rows(list(layer.token_indices[adapter]), get(layer.trainable_tokens_delta, adapter))
    if adapter in layer.lora_A:
        a, b = get(layer.lora_A[adapter], "weight"), get(layer.lora_B[adapter], "weight")
        transposed = a.ndim == 2 and layer.fan_in_fan_out
    else:
        a, b = get(layer.lora_embedding_A, adapter), get(layer.lora_embedding_B, adapter)
        transposed = True
    if a.ndim > 2:
        return _Convolution(b, a, layer.scaling[adapter])
    if is_stack:
        # PEFT stacks the experts outermost in A's rows, and innermost in B's columns.
        a = a.unflatten(0, (layer.num_experts, -1))
        b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
        transposed = not getattr(layer, "_did_swap_in_out_features", False)
    left, right = (a.mT, b.mT) if transposed else (b, a)
    return _LowRank(left, right, layer.scaling[adapter])
