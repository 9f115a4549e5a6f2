"""Finds all of a module's state, and the name that each tensor has without wrappers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from weightwire._errors import LayoutError
from weightwire._views import is_instance
from weightwire.torch import _flat, _lora, _outside_state
from weightwire.torch._boxes import FlatShard, is_dtensor, local_part
from weightwire.torch._entry import Entry
from weightwire.torch._subclasses import inner_names

#: The children under which torch.compile, activation checkpointing, FSDP1 and PEFT keep what they
#: wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer")


class Walk:
    """With `dequantize`, a weight of bitsandbytes' is found as the matrix that it stands for."""

    def __init__(self, root: torch.nn.Module, dequantize: bool) -> None:
        self.entries: list[Entry] = []
        #: Buffers that are not saved, such as rotary caches.
        self.transient: list[str] = []
        #: PEFT's layers, each with its path and its active adapters.
        self.adapted: dict[Any, tuple[str, list[str]]] = {}
        #: The outermost transformers models, by the prefix of their names.
        self.models: dict[str, Any] = {}
        #: What trains and is no entry, by name, with the reason.
        self.overlooked: dict[str, str] = {}
        #: PEFT's wrappers of whole modules, each with the copy that it had in use.
        self._copies_in_use: list[tuple[Any, torch.nn.Module]] = []
        self._dequantize = dequantize
        self._flattened = _flat.flattened_in(root)
        self._flat_ids = {
            id(each.handle.flat_param) for own in self._flattened.values() for each in own.values()
        }
        self._seen = set(self._flat_ids)
        self._inside_model = False
        self._visit(root, "", "")
        self.overlooked |= {
            name: f"{name!r} trains, and is of an adapter that is inactive or of an unknown kind"
            for name, each in root.named_parameters()
            if each.requires_grad and id(each) not in self._seen
        }

    def has_switched_copies(self) -> bool:
        """Choosing another adapter changes which of a module's copies runs, and no table."""
        return any(_children(wrapper)[0][1] is not copy for wrapper, copy in self._copies_in_use)

    def read(self, module: Any, key: str) -> Any:
        """A parameter, as an entry's `current` would give it."""
        while inner := [child for _, child, wraps in _children(module) if wraps]:
            module = inner[0]
        return self._finder(module, key, key)()

    def _visit(self, module: Any, path: str, name: str) -> None:
        is_model = not self._inside_model and is_instance(
            module, "transformers.modeling_utils", "PreTrainedModel"
        )
        if is_model:
            self.models[name], self._inside_model = module, True
        if _saves_copies(module):
            self._copies_in_use.append((module, _children(module)[0][1]))
        self._add_own(module, path, name)
        if _lora.is_lora(module):
            self._visit_lora(module, path, name)
        elif _lora.is_trainable_tokens(module):
            self._visit_trainable_tokens(module, path, name)
        else:
            for key, child, wraps in _children(module):
                self._visit(child, f"{path}{key}.", name if wraps else f"{name}{key}.")
        if is_model:
            self._inside_model = False

    def _add_own(self, module: Any, path: str, name: str) -> None:
        flattened = self._flattened.get(module, {})
        for key in {**flattened, **module._parameters, **module._buffers}:
            tensor = module._parameters.get(key, module._buffers.get(key))
            if key in module._non_persistent_buffers_set:
                self.transient.append(name + key)
            elif key in flattened or (tensor is not None and id(tensor) not in self._flat_ids):
                self._add_tensor(module, key, path + key, name + key)
        quantized = _outside_state.is_bitsandbytes(module)
        if not (quantized and self._dequantize) and not _flat.is_fsdp1(module):
            for key, current, store in _outside_state.outside_state(module, path):
                entry = Entry(path + key, name + key, current, owner=module, store=store)
                entry.is_copy, entry.is_quantized = store is not None, quantized
                self.entries.append(entry)
        self.overlooked |= {
            name
            + key: f"{path + key!r} trains, and is no parameter; make it one, or see trainer_only"
            for key, value in vars(module).items()
            if isinstance(value, torch.Tensor) and value.requires_grad
            if value._base is None and value.is_leaf  # FSDP1 leaves views of its own here
        }

    def _add_tensor(self, module: Any, key: str, path: str, name: str) -> None:
        self._seen.add(id(module._parameters.get(key)))
        current = self._finder(module, key, path)
        tensor, is_parameter = current(), key not in module._buffers
        if torch.nn.parameter.is_lazy(tensor):
            raise LayoutError(f"cannot use {path!r}: it is lazy; run a forward pass first")
        is_sharded = isinstance(tensor, FlatShard) or is_dtensor(tensor)
        packed = key == "weight" and _outside_state.is_bitsandbytes(module)
        inner = inner_names(local_part(tensor))
        if is_sharded and (inner or (packed and self._dequantize)):
            raise LayoutError(
                f"cannot use {path!r}: its values are quantised and sharded; train it with DDP"
            )
        if packed and self._dequantize:
            values = functools.partial(_outside_state.dequantized, module)
            self.entries.append(Entry(path, name, values, True, module, is_copy=True))
        elif inner:
            # As torchao names them in its own checkpoints.
            for attribute in inner:
                suffix = f"_{key}_{attribute}"
                find = functools.partial(lambda each: getattr(current(), each), attribute)
                at, called = path.removesuffix(key) + suffix, name.removesuffix(key) + suffix
                self.entries.append(Entry(at, called, find, True, module, is_quantized=True))
        else:
            entry = Entry(path, name, current, is_parameter, module, is_quantized=packed)
            if flattened := self._flattened.get(module, {}).get(key):
                entry.storage = flattened.storage
            self.entries.append(entry)

    def _finder(self, module: Any, key: str, path: str) -> Callable[[], Any]:
        if flattened := self._flattened.get(module, {}).get(key):
            return flattened.shard
        table = module._parameters if key in module._parameters else module._buffers
        find = functools.partial(table.__getitem__, key)
        if getattr(find(), "_fsdp_flattened", False) or key == "_flat_param":
            raise LayoutError(
                f"cannot use {path!r}: FSDP1 has flattened it; give the outermost wrapper, and "
                "not the module inside it"
            )
        return _flat.partition_of(path, find) if _flat.is_partitioned(find()) else find

    def _visit_base(self, layer: Any, path: str, name: str) -> list[str]:
        """Returns the layer's active adapters."""
        first = len(self.entries)
        self._visit(layer.base_layer, f"{path}base_layer.", name)
        for entry in self.entries[first:]:
            if entry.name == name + getattr(layer, "parameter_name", "weight"):
                entry.layers.append(layer)
        adapters = _lora.active_adapters(layer)
        self.adapted[layer] = (path.rstrip("."), adapters)
        return adapters

    def _visit_lora(self, layer: Any, path: str, name: str) -> None:
        first = len(self.entries)
        adapters = self._visit_base(layer, path, name)
        # Each adapted parameter of one module has a layer of its own, around the one before.
        # PEFT's files tell their factors apart as here.
        for entry in self.entries[first:] if _lora.is_lora(layer.base_layer) else ():
            if entry.adapter_of:
                entry.name = f"{name}base_layer.{entry.name.removeprefix(name)}"
        first = len(self.entries)
        for adapter in adapters:
            # As in PEFT's own files, a lone adapter's name is left out.
            suffix = f".{adapter}" if len(adapters) > 1 else ""
            for factor, held in _lora.factors(layer, adapter).items():
                at, called = f"{path}{factor}.{adapter}", f"{name}{factor}{suffix}"
                if isinstance(held, torch.nn.ModuleDict):
                    self._visit(held[adapter], f"{at}.", f"{called}.")
                else:
                    self._add_tensor(held, adapter, at, called)
            called = f"lora_scaling{suffix}"
            self._add_setting(path + called, name + called, *_lora.scaling_state(layer, adapter))
        for entry in self.entries[first:]:
            entry.adapter_of = layer

    def _visit_trainable_tokens(self, layer: Any, path: str, name: str) -> None:
        adapters = self._visit_base(layer, path, name)
        first = len(self.entries)
        for adapter in adapters:
            for table in ("trainable_tokens_delta", "trainable_tokens_original"):
                key = f"{table}.{adapter}"
                self._add_tensor(getattr(layer, table), adapter, path + key, name + key)
            key = f"token_indices.{adapter}"
            self._add_setting(path + key, name + key, *_lora.token_state(layer, adapter))
        for entry in self.entries[first:]:
            entry.adapter_of = layer

    def _add_setting(self, path: str, name: str, current: Any, store: Any) -> None:
        self.entries.append(Entry(path, name, current, is_copy=True, store=store))


def is_deepspeed_engine(module: object) -> bool:
    return is_instance(module, "deepspeed.runtime.engine", "DeepSpeedEngine")


def _saves_copies(module: object) -> bool:
    return is_instance(module, "peft.utils.other", "ModulesToSaveWrapper")


def _children(module: Any) -> list[tuple[str, torch.nn.Module, bool]]:
    """Each with its key, and whether `module` only wraps it."""
    if _saves_copies(module):
        for adapter in () if module.disable_adapters else module.active_adapters:
            if adapter in module.modules_to_save:
                return [(f"modules_to_save.{adapter}", module.modules_to_save[adapter], True)]
        return [("original_module", module.original_module, True)]
    if is_deepspeed_engine(module):
        return [("module", module.module, True)]
    wrapped: tuple[str, ...] = _WRAPPED
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        wrapped = ("module",)
    elif is_instance(module, "peft.peft_model", "PeftModel"):
        wrapped = ("base_model",)
    elif is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
        wrapped = ("model",)
    elif is_instance(module, "peft.utils.other", "TrainableTokensWrapper"):
        wrapped = ("token_adapter",)
    return [(key, c, key in wrapped) for key, c in module._modules.items() if c is not None]
