"""State that a module saves, and that is neither a parameter nor a buffer."""

import functools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from weightwire._errors import LayoutError

_log = logging.getLogger("weightwire")

EXTRA_STATE = "_extra_state"

#: Their extra state is the history of FP8 training, which no engine needs.
_TRAINING_ONLY = ("transformer_engine.", "megatron.")


class State(NamedTuple):
    #: As in the module's state_dict.
    key: str
    current: Callable[[], torch.Tensor]
    #: None if `current` gives the very memory that the module uses.
    store: Callable[[torch.Tensor], None] | None = None


def outside_state(module: Any, path: str) -> Iterator[State]:
    if quant_state(module) is not None:
        yield from _four_bit_state(module, path)
    elif _row_scales(module) is not None:
        yield State("SCB", lambda: _row_scales(module))
        yield State("weight_format", lambda: torch.tensor(0, dtype=torch.uint8), lambda _: None)
    elif _saves_in_its_own_way(module):
        yield from _saved_state(module, path)


def is_bitsandbytes(module: Any) -> bool:
    """Whether its `weight` is quantised by that library."""
    return quant_state(module) is not None or _row_scales(module) is not None


def dequantized(module: Any) -> torch.Tensor:
    from bitsandbytes import functional

    if (state := quant_state(module)) is not None:
        return functional.dequantize_4bit(module.weight.data, state)
    return functional.int8_vectorwise_dequant(module.weight.data, _row_scales(module))


def quant_state(module: Any) -> Any:
    """FSDP replaces the weight, so bitsandbytes has it on the layer too."""
    if "quant_state" not in vars(module):
        return None
    return getattr(getattr(module, "weight", None), "quant_state", None) or module.quant_state


def _row_scales(module: Any) -> Any:
    """The first forward pass of an 8-bit layer moves them from its weight to its state."""
    if not hasattr(vars(module).get("state"), "SCB") or module.state.has_fp16_weights:
        return None
    scales = getattr(module.weight, "SCB", None)
    return module.state.SCB if scales is None else scales


def _four_bit_state(module: Any, path: str) -> Iterator[State]:
    def code_book(key: str, find: Callable[[], torch.Tensor]) -> State:
        """Layers may share one, or not, so it travels through a copy."""
        return State(key, find, lambda values: find().copy_(values))

    made_from, packed_settings = None, None

    def settings() -> torch.Tensor:
        """Packing them waits for the GPU, so it is done once for each state."""
        nonlocal made_from, packed_settings
        if made_from is not (state := quant_state(module)):
            made_from, packed_settings = state, state.as_dict(packed=True)[settings_key]
        return packed_settings

    def store_settings(packed: torch.Tensor) -> None:
        nonlocal made_from
        state, theirs, ours = quant_state(module), _unpacked(packed), _unpacked(settings())
        made_from = None
        if state.nested and "nested_offset" in theirs:
            state.offset.fill_(theirs["nested_offset"])
            ours["nested_offset"] = theirs["nested_offset"]
        if theirs != ours:
            raise LayoutError(
                f"{path}weight is quantised with {ours} here, and with {theirs} on the trainer; "
                "load both with one BitsAndBytesConfig and dtype"
            )

    settings_key = f"quant_state.bitsandbytes__{quant_state(module).quant_type}"
    yield State("weight.absmax", lambda: quant_state(module).absmax)
    yield code_book("weight.quant_map", lambda: quant_state(module).code)
    if quant_state(module).nested:
        yield State("weight.nested_absmax", lambda: quant_state(module).state2.absmax)
        yield code_book("weight.nested_quant_map", lambda: quant_state(module).state2.code)
    yield State(f"weight.{settings_key}", settings, store_settings)


def _unpacked(packed: torch.Tensor) -> dict[str, Any]:
    return dict(json.loads(bytes(packed.tolist())))


def _saves_in_its_own_way(module: Any) -> bool:
    kind, plain = type(module), torch.nn.Module
    return (
        kind.get_extra_state is not plain.get_extra_state
        or kind._save_to_state_dict is not plain._save_to_state_dict
        or (
            not module._modules
            and (module._state_dict_hooks or kind.state_dict is not plain.state_dict)
        )
    ) and not any(each.__module__.startswith(_TRAINING_ONLY) for each in kind.__mro__)


def _own_state_dict(module: Any) -> dict[str, Any]:
    if not module._modules:
        return dict(module.state_dict())
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", False)
    return state


def _saved_state(module: Any, path: str) -> Iterator[State]:
    """Each tensor and number in what it saves. They return by the module's own loading."""

    def read(key: str, index: int) -> torch.Tensor:
        leaf = pytree.tree_leaves(_own_state_dict(module)[key])[index]
        return torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)

    def store(key: str, index: int, values: torch.Tensor) -> None:
        state = _own_state_dict(module)
        leaves, structure = pytree.tree_flatten(state[key])
        old = leaves[index]
        leaves[index] = values.to(old, copy=True) if torch.is_tensor(old) else values.item()
        state[key] = pytree.tree_unflatten(leaves, structure)
        for name in module._parameters:  # they need not be copied onto themselves
            state.pop(name, None)
        errors: list[str] = []
        module._load_from_state_dict(state, "", {}, False, [], [], errors)
        if errors or not torch.equal(read(key, index).to(values), values):
            raise LayoutError(f"{path}{key} is saved by its module, and not loaded; `ignore` it")

    for key, value in _own_state_dict(module).items():
        if key in module._parameters or key in module._buffers:
            continue
        for index, (steps, leaf) in enumerate(pytree.tree_flatten_with_path(value)[0]):
            name = ".".join([key, *(str(step).strip("[].'") for step in steps)])
            if isinstance(leaf, torch.Tensor | int | float):
                yield State(
                    name, functools.partial(read, key, index), functools.partial(store, key, index)
                )
            elif not isinstance(leaf, str | torch.dtype | None):
                _log.warning(
                    "%r is a %s, and only tensors and numbers are kept in step",
                    path + name,
                    type(leaf).__name__,
                )
