"""Checks a layout against vLLM: an update of ours must leave the same bytes as a load of its own.

The audit cannot do this, as it reads through the very views that are in doubt.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise

from weightwire import PublishedTensor
from weightwire.torch._tracing import box_of, storage_of
from weightwire.vllm._layout import Layout, put_back_afterwards

_CHUNK = 1 << 22
_HELPERS = ("impl", "quant_method", "moe_quant_config")


@torch.no_grad()
def rehearse(layout: Layout, worker: Any) -> bool:
    """Overwrites the followed weights. Returns whether updates need `layout.derive`."""
    model, device = layout.model, worker.device
    own: dict[str, list[Any]] = {}
    for piece in layout.pieces:
        own.setdefault(piece.name, []).append(piece)

    layout.clear()
    for name, pieces in own.items():
        values = _values(layout.published[name], device)
        for piece in pieces:
            piece.place.copy_(box_of(values, piece.offset, piece.place.shape))
    written = _digests(model)
    viewed = [_digest(piece.place) for piece in layout.pieces]
    layout.derive()
    derived = _digests(model)
    # A step that changes the weights themselves would pile up from one update to the next.
    layout.refuse_repacked(
        [p.name for p, was in zip(layout.pieces, viewed, strict=True) if _digest(p.place) != was]
    )

    with put_back_afterwards(model):
        layerwise.initialize_layerwise_reload(model)
        sources = {name: layout.first_names.get(name, name) for name in layout.loaded}
        model.load_weights(
            (name, _values(layout.published[each], device if each in own else torch.device("meta")))
            for name, each in sources.items()
        )
        layerwise.finalize_layerwise_reload(model, worker.model_config)
        loaded = _digests(model)
    stale = [path for path, (_, digest) in loaded.items() if derived.get(path, (0, 0))[1] != digest]
    if not worker.model_config.enforce_eager:  # a CUDA graph would go on reading the old place
        stale += [
            path
            for path, (address, digest) in derived.items()
            if path in written and written[path][0] != address and written[path][1] != digest
        ]
    layout.refuse_repacked(stale)
    # A model's own step may keep its copies where they cannot be seen. The shared layers' do not.
    return any(
        hasattr(layer, "process_weights_after_loading")
        and not type(layer).__module__.startswith("vllm.model_executor.layers.")
        for layer in model.modules()
    ) or any(written.get(path, (0, 0))[1] != digest for path, (_, digest) in derived.items())


def _values(tensor: PublishedTensor, device: torch.device) -> torch.Tensor:
    """The same on every call and rank, and different for each tensor."""
    dtype = getattr(torch, tensor.dtype)
    if device.type == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    dice = torch.Generator(device).manual_seed(zlib.crc32(tensor.name.encode()))
    drawn = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
    values = torch.empty(tensor.shape, dtype=drawn, device=device)
    return values.uniform_(0.01, 1 if dtype.is_floating_point else 100, generator=dice).to(dtype)


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of the layers and their kernels, but for the KV cache."""
    for prefix, layer in model.named_modules():
        members = layer._parameters | layer._buffers | vars(layer)
        yield from _tensors_in(prefix, members)


def _tensors_in(prefix: str, members: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in members.items():
        if isinstance(value, torch.Tensor) and not value.is_meta and "kv_cache" not in name:
            yield f"{prefix}.{name}", value.data
        elif name in _HELPERS or type(value).__name__ == "FusedMoEQuantDesc":
            yield from _tensors_in(f"{prefix}.{name}", getattr(value, "__dict__", {}))


def _digests(model: torch.nn.Module) -> dict[str, tuple[int, object]]:
    """Each tensor's address and digest."""
    return {path: (storage_of(each), _digest(each)) for path, each in _tensors(model)}


def _digest(tensor: torch.Tensor) -> object:
    """Depends on each element's bits and place. It is made on the tensor's device."""
    # The stride of a single element may be anything, and view() minds.
    words = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if tensor.itemsize > 1:
        words = words.view(torch.int16)
    sums = []
    for chunk in words.split(_CHUNK):
        mixed = torch.arange(1, len(chunk) + 1, device=chunk.device).mul_(0x5851F42D4C957F2D)
        sums.append(mixed.bitwise_xor_(mixed >> 29).mul_(chunk).sum())
    return tuple(tensor.shape), torch.stack(sums).tolist()
