"""What a transformers model's class and config say of it, however it was loaded or wrapped."""

import copy
import functools
import importlib.util
import re
from typing import Any

import torch

from weightwire._errors import LayoutError


def has_conversions() -> bool:
    """Before version 5 of transformers, checkpoints have the model's own tensors."""
    return importlib.util.find_spec("transformers.core_model_loading") is not None


class Architecture:
    """`dtype` is what an engine would pass to `from_pretrained`, if that is known."""

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        self.model = model
        self._dtype = dtype
        # FSDP2 swaps in a class of its own, which transformers takes for custom code.
        self.kind = next(c for c in type(model).__mro__ if not c.__module__.startswith("torch."))

    @functools.cached_property
    def skeleton(self) -> Any:
        """A new model on the meta device."""
        config = copy.deepcopy(self.model.config)
        default = torch.get_default_dtype()
        dtype = self._dtype or default
        _set_dtype(config, dtype)
        try:
            # Models say which of their tensors stay float32 by overriding the default.
            torch.set_default_dtype(dtype)
            with torch.inference_mode(False), torch.device("meta"):
                return self.kind(config)
        except Exception as error:
            raise self.failure(error) from error
        finally:
            torch.set_default_dtype(default)

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The skeleton's, each contiguous and with a storage of its own."""
        state = self.skeleton.state_dict()
        with torch.inference_mode(False):
            return {
                name: torch.empty(each.shape, dtype=each.dtype, device="meta")
                for name, each in state.items()
                if torch.is_tensor(each)
            }

    def keeps_float32(self, name: str, ask_skeleton: bool) -> bool:
        """Whether `from_pretrained` leaves the tensor `name` in float32."""
        if self._kept and self._kept.search(name):
            return True
        return ask_skeleton and name in self.tensors and self.tensors[name].dtype == torch.float32

    def failure(self, error: Exception) -> LayoutError:
        return LayoutError(
            f"cannot tell how a {self.kind.__name__} is named in its checkpoints ({error!r}); pass "
            "checkpoint_names=False on both sides"
        )

    @functools.cached_property
    def _kept(self) -> re.Pattern[str] | None:
        patterns = list(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())
        if self._dtype == torch.float16:
            patterns += getattr(self.model, "_keep_in_fp32_modules", None) or ()
        return re.compile("|".join(patterns).replace("*", ".*")) if patterns else None


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Saving leaves a string there, which some models' constructors cannot take."""
    config.dtype = dtype
    for key in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, key, None)) is not None:
            _set_dtype(inner, dtype)
