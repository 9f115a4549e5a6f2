"""A module's state, and whether it is still what was declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from weightwire._errors import UsageError, refuse_layout
from weightwire._views import is_instance
from weightwire.torch._architecture import Architecture
from weightwire.torch._entry import Entry
from weightwire.torch._merging import obstacle
from weightwire.torch._structure import watch_structure
from weightwire.torch._walk import Walk


class Inventory:
    """`entries` stay the same objects for its whole life. `walk` is the latest look at the module.

    `dtype` is the 16-bit dtype in which engines load the model, if that is known.
    """

    def __init__(
        self, module: Any, dequantize: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"a {type(module).__name__} is no torch.nn.Module")
        self.module = module
        self._dequantize = dequantize
        self.walk = self._look()
        self._structure = watch_structure(module)
        self.entries = self.walk.entries
        #: The transformers models in it, by the prefix of their names.
        self.architectures = {
            prefix: Architecture(model, dtype) for prefix, model in self.walk.models.items()
        }

    def model_of(self, entry: Entry) -> str | None:
        """The key in `architectures` of the model that has it."""
        return next((each for each in self.architectures if entry.name.startswith(each)), None)

    def entries_of(self, prefix: str) -> dict[str, Entry]:
        """Those of one model in `architectures`, by the names that they have within it."""
        own = (entry for entry in self.entries if self.model_of(entry) == prefix)
        return {entry.name.removeprefix(prefix): entry for entry in own}

    def read(self, module: Any, key: str) -> Any:
        return self.walk.read(module, key)

    def refresh(
        self, peer: str, matters: Callable[[Entry], bool], merging: bool, force: bool = False
    ) -> None:
        """Follows modules that have been wrapped, or replaced by their like. Raises a LayoutError
        if an entry that `matters` has come or gone, or has been given an adapter to be merged."""
        for module in self._sharded:
            module.reshard()
        if not (force or self._structure.has_changed() or self.walk.has_switched_copies()):
            return
        walk = self._look()
        before = {entry.name: entry for entry in self.entries if matters(entry)}
        now = {entry.name: entry for entry in walk.entries if matters(entry)}
        problems = [f"{name!r} is new" for name in now if name not in before]
        problems += [f"{name!r} has gone" for name in before if name not in now]
        for name, entry in before.items():
            if name in now and now[name].shape != entry.shape and not entry.is_copy:
                problems.append(f"{name!r} was {list(entry.shape)}, and is {list(now[name].shape)}")
            elif name in now and merging and now[name].layers and not entry.layers:
                problems.append(f"{name!r} has been given an adapter")
            elif name in now and merging and now[name].layers and (why := obstacle(now[name])):
                problems.append(why)
        problems += [
            why for name, why in walk.overlooked.items() if name not in self.walk.overlooked
        ]
        refuse_layout(
            f"the module has changed since the {peer} was made; make a new one once the model has "
            "its final form",
            problems,
        )
        found = {entry.name: entry for entry in walk.entries}
        for entry in self.entries:
            if entry.name in found:
                entry.follow(found[entry.name])
        self.walk, self._structure = walk, watch_structure(self.module)

    def _look(self) -> Walk:
        # After a forward pass, FSDP2 may leave gathered copies in the place of its parameters.
        self._sharded = [
            each
            for each in self.module.modules()
            if is_instance(each, "torch.distributed.fsdp", "FSDPModule")
        ]
        for module in self._sharded:
            module.reshard()
        return Walk(self.module, self._dequantize)
