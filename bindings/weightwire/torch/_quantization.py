"""Which tensors an FP8 engine takes quantised, and how: from its checkpoint or its config."""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

import weightwire
from weightwire import CheckpointTensor, UsageError
from weightwire._options import PublishAs
from weightwire.torch._files import config_of, read_tensor

_FP8 = "float8_e4m3fn"
_BLOCK = 128
#: Linear layers that no engine quantises.
_NEVER = re.compile(r"(^|\.)(lm_head|gate|router|shared_expert_gate|eh_proj)$")
#: Scales that a calibration has fixed, and that no weight determines.
_CALIBRATED = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".q_scale")

_Scaling = Literal["tensor", "channel", "block"]


class Quantization:
    """`given` is a checkpoint's path, or a config as a file, a dict or an object."""

    def __init__(self, given: object) -> None:
        stored: dict[str, CheckpointTensor] = {}
        if isinstance(given, str | os.PathLike) and Path(given).name != "config.json":
            stored = {each.name: each for each in weightwire.list_checkpoint_tensors(given)}
            given = next(iter(stored.values())).file.with_name("config.json")
            given = given if given.exists() else {}
        config = config_of("quantization", given)
        #: The dtype of the tensors that are not quantised, if it says.
        self.dtype = _main_dtype(config, stored.values())
        settings = config.get("quantization_config") or config
        _require_float32_scales(settings)
        self._by_name = {
            name: _as_stored(each, stored) for name, each in stored.items() if each.dtype == _FP8
        }
        self._calibrated = [each for name, each in stored.items() if name.endswith(_CALIBRATED)]
        if stored and not self._by_name:
            raise UsageError(f"the checkpoint in `quantization` has no {_FP8} tensor")
        rules = [] if stored else _rules_of(settings)
        self._rules = [(_Layers(targets), scaling, suffix) for targets, scaling, suffix in rules]
        keys = ("modules_to_not_convert", "ignored_layers", "ignore")
        self._skipped = _Layers([each for key in keys for each in settings.get(key) or ()])

    def of(self, names: tuple[str, ...], is_linear: bool) -> PublishAs | None:
        """`names` are the tensor's published name, and others that a config may use for it."""
        if self._by_name or not is_linear:
            return self._by_name.get(names[0])
        layers = list(dict.fromkeys(name.removesuffix(".weight") for name in names))
        if _NEVER.search(layers[0]) or self._skipped.has(layers):
            return None
        for targets, scaling, suffix in self._rules:
            if targets.has([*layers, "Linear"]):
                return {"serve_as": _FP8, "scaling": scaling, "scale_name": names[0] + suffix}
        return None

    def constants(self, published: Iterable[str]) -> dict[str, torch.Tensor]:
        """The checkpoint's scales of activations and of the KV cache, for published layers."""
        modules = {name[: dot.start()] for name in published for dot in re.finditer(r"\.", name)}
        return {
            each.name: read_tensor(each)
            for each in self._calibrated
            if each.name.rpartition(".")[0] in modules
        }


def _main_dtype(config: Mapping[str, Any], stored: Iterable[CheckpointTensor]) -> str | None:
    named = config.get("dtype") or config.get("torch_dtype")
    found = [str(named).removeprefix("torch."), *(each.dtype for each in stored)]
    return next((each for each in found if each in ("bfloat16", "float16")), None)


def _refuse(what: str) -> UsageError:
    return UsageError(
        f"`quantization` asks for {what}; weightwire makes {_FP8} with float32 scales, for each "
        f"matrix, row or block of {_BLOCK} x {_BLOCK}"
    )


def _require_float32_scales(settings: Mapping[str, Any]) -> None:
    if settings.get("scale_fmt") not in (None, "float"):
        raise _refuse(f"scales in {settings['scale_fmt']}")
    if list(settings.get("weight_block_size") or [_BLOCK] * 2) != [_BLOCK] * 2:
        raise _refuse(f"blocks of {settings['weight_block_size']}")


def _as_stored(values: CheckpointTensor, stored: Mapping[str, CheckpointTensor]) -> PublishAs:
    name = values.name
    candidates = (f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale")
    scales = next((stored[each] for each in candidates if each in stored), None)
    if scales is None or len(values.shape) < 2:
        raise _refuse(f"{name!r}, which has no scales")
    *stack, rows, columns = values.shape
    grids: dict[_Scaling, list[tuple[int, ...]]] = {
        "block": [(*stack, math.ceil(rows / _BLOCK), math.ceil(columns / _BLOCK))],
        "channel": [(*stack, rows, 1)],
        "tensor": [tuple(stack), (*stack, 1)],
    }
    for scaling, shapes in grids.items():
        if scales.shape in shapes and scales.dtype in ("float32", "bfloat16", "float16"):
            return {"serve_as": _FP8, "scaling": scaling, "scale_name": scales.name}
    raise _refuse(f"{scales.dtype} scales {list(scales.shape)} for {name!r}, {list(values.shape)}")


def _rules_of(settings: Mapping[str, Any]) -> list[tuple[list[str], _Scaling, str]]:
    """Each has the layers that it is for, their scaling, and the suffix of their scales' names."""
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    groups = list((settings.get("config_groups") or {}).values())
    activations = [group.get("input_activations") or {} for group in groups]
    is_static = settings.get("activation_scheme") == "static" or any(
        each and not each.get("dynamic") for each in activations
    )
    if is_static or settings.get("kv_cache_scheme"):
        raise UsageError(
            "`quantization` has calibrated scales, which only the engine's checkpoint holds; give "
            "its path"
        )
    if method == "fp8":
        in_blocks = bool(settings.get("weight_block_size"))
        return [
            (["Linear"], "block", "_scale_inv") if in_blocks else (["Linear"], "tensor", "_scale")
        ]
    if method == "fbgemm_fp8":
        return [(["Linear"], "channel", "_scale")]
    if method != "compressed-tensors":
        raise _refuse(f"the quant_method {method!r}")
    rules: list[tuple[list[str], _Scaling, str]] = []
    for group in groups:
        weights = group.get("weights") or {}
        form = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
        blocks = list(weights.get("block_structure") or [_BLOCK] * 2)
        if form[:2] != ("float", 8) or form[2] not in ("tensor", "channel", "block"):
            raise _refuse("{1}-bit {0} weights with a scale for each {2}".format(*form))
        if blocks != [_BLOCK] * 2:
            raise _refuse(f"blocks of {blocks}")
        rules.append((list(group.get("targets") or ["Linear"]), weights["strategy"], "_scale"))
    return rules


class _Layers:
    """A config names a layer, a module that has it, or the end of its name, or gives a pattern.

    Released ones list hundreds, and a model may have 100,000 layers.
    """

    def __init__(self, given: list[str]) -> None:
        self._names = {each for each in given if not each.startswith("re:") and "*" not in each}
        patterns = [
            each[3:] if each.startswith("re:") else fnmatch.translate(each)
            for each in given
            if each not in self._names
        ]
        self._pattern = re.compile("|".join(f"(?:{each})" for each in patterns) or "(?!)")

    def has(self, names: list[str]) -> bool:
        """`names` are those of one layer."""
        for name in names:
            words = name.split(".")
            spans = itertools.combinations(range(len(words) + 1), 2)
            if self._pattern.match(name) or any(
                ".".join(words[a:b]) in self._names for a, b in spans
            ):
                return True
        return False
