"""PEFT's LoRA and trainable-token layers, which are known by their attributes."""

from collections.abc import Callable
from typing import Any

import torch

_State = tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], None]]


def is_lora(module: torch.nn.Module) -> bool:
    return "base_layer" in module._modules and "lora_A" in module._modules


def is_trainable_tokens(module: torch.nn.Module) -> bool:
    return "base_layer" in module._modules and "trainable_tokens_delta" in module._modules


def active_adapters(layer: Any) -> list[str]:
    own = layer.token_indices if is_trainable_tokens(layer) else layer.scaling
    return [name for name in layer.active_adapters if name in own]


def adapters_in_effect(layer: Any) -> list[str]:
    """Those that the layer's forward pass adds to its base."""
    return [] if layer.merged or layer.disable_adapters else active_adapters(layer)


def factors(layer: Any, adapter: str) -> dict[str, Any]:
    """The layer's containers that hold something of `adapter`'s."""
    held = {name: getattr(layer, name, {}) for name in layer.adapter_layer_names}
    return {name: container for name, container in held.items() if adapter in container}


def scaling_state(layer: Any, adapter: str) -> _State:
    """Reads and writes the number by which the adapter's product is multiplied."""

    def read() -> torch.Tensor:
        scaling = layer.scaling[adapter] if adapter in adapters_in_effect(layer) else 0
        return torch.tensor(float(scaling), dtype=torch.float64, device="cpu")

    def store(value: torch.Tensor) -> None:
        layer.scaling[adapter] = float(value)

    return read, store


def token_state(layer: Any, adapter: str) -> _State:
    """Reads and writes the rows that the adapter trains."""

    def store(indices: torch.Tensor) -> None:
        layer.token_indices[adapter] = indices.tolist()

    return lambda: torch.tensor(layer.token_indices[adapter], device="cpu"), store
