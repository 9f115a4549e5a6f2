"""Finds the published tensors that fill each of an engine's."""

import contextlib
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from weightwire._errors import LayoutError
from weightwire.torch import _loader
from weightwire.torch._boxes import Part
from weightwire.torch._entry import Entry, collisions
from weightwire.torch._inventory import Inventory
from weightwire.torch._naming import Naming
from weightwire.torch._outside_state import EXTRA_STATE
from weightwire.torch._patterns import Patterns, Rename

_log = logging.getLogger("weightwire")

#: PEFT's files have this before each name.
_PEFT_PREFIX = "base_model.model."


class Loaded(NamedTuple):
    """Entries that the model's loader makes from published tensors, by more than a few copies."""

    conversion: _loader.Conversion
    #: The published name of each of the conversion's sources, and the entry of each result.
    sources: dict[str, str]
    targets: dict[str, Entry]


class Matching:
    """An entry is filled under its usual names if those are published. Otherwise it is filled as
    the model's own loader would fill it, from names that no other entry has taken."""

    def __init__(
        self,
        inventory: Inventory,
        published: _loader.Shapes,
        ignored: Patterns,
        rename: Rename | None,
        checkpoint_names: bool,
    ) -> None:
        self._inventory, self._published = inventory, published
        #: The entries that are filled in place, and those that are filled through the loader.
        self.parts: dict[Entry, list[Part]] = {}
        self.loaded: list[Loaded] = []
        #: The published tensors that this engine does without, and its own that nothing fills.
        self.unneeded = {name for name in published if ignored.matching(name)}
        self.left_alone: list[str] = []

        naming = Naming(inventory, checkpoint_names, as_loaded=False)
        as_named = {entry: list(parts) for entry, parts in naming.parts.items()}
        naming.rename(rename)
        #: What each entry that is still unfilled asks for.
        self._wanted: dict[Entry, list[Part]] = {}
        self._is_whole: dict[Entry, bool] = {}
        for entry, parts in naming.parts.items():
            left_alone = [part.name for part in parts if ignored.matching(part.name)]
            skipped = set(left_alone)
            wanted = [part for part in parts if part.name not in skipped]
            self.left_alone += left_alone
            self._is_whole[entry] = len(wanted) == len(parts)
            if wanted:
                self._wanted[entry] = wanted
        for entry, parts in list(self._wanted.items()):
            if entry not in naming.unplaced:
                self._take(entry, parts)
        for prefix in inventory.architectures if self._spare() else ():
            # checkpoint_names=False is also the remedy for a class that cannot be built again.
            with contextlib.nullcontext() if checkpoint_names else contextlib.suppress(LayoutError):
                self._load(prefix)
        self._take_other_names(as_named)
        self._excuse()

    def names(self) -> dict[Entry, list[str]]:
        """For each entry, the published tensors that fill it."""
        found = {e: list(dict.fromkeys(p.name for p in parts)) for e, parts in self.parts.items()}
        for each in self.loaded:
            found |= {entry: list(each.sources.values()) for entry in each.targets.values()}
        return {entry: found[entry] for entry in self._inventory.entries if entry in found}

    def unfilled(self) -> dict[str, str]:
        """The names that are asked for and not published, each with the path of its entry."""
        # A checkpoint has a tied tensor under one of its names.
        filled = {_place_of(entry) for entry in self.names() if self._is_whole[entry]}
        return {
            part.name: entry.path
            for entry, parts in self._wanted.items()
            if _place_of(entry) not in filled
            for part in parts
            if part.name not in self._published
        }

    def asked_for(self) -> set[str]:
        """The published names that have a place here, even if it is of another shape."""
        names = {name for each in self.names().values() for name in each} | self.unneeded
        return names | {part.name for parts in self._wanted.values() for part in parts}

    def misshapen(self) -> dict[Entry, list[Part]]:
        """The entries whose names are published with other shapes."""
        found = {
            entry: [p for p in parts if self._published.get(p.name, p.shape) != p.shape]
            for entry, parts in self._wanted.items()
        }
        return {entry: parts for entry, parts in found.items() if parts}

    def problems(self) -> list[str]:
        problems = [
            f"{part.name!r} is {list(part.shape)} here, and {list(self._published[part.name])} on "
            "the trainer"
            for parts in self.misshapen().values()
            for part in parts
        ]
        problems += [
            f"{name!r} is not published, so nothing fills {path!r}"
            for name, path in self.unfilled().items()
        ]
        return problems + collisions((e, p) for e, parts in self.parts.items() for p in parts)

    def _spare(self) -> set[str]:
        taken = {name for names in self.names().values() for name in names}
        return self._published.keys() - taken - self.unneeded

    def _take(self, entry: Entry, parts: list[Part]) -> None:
        if entry.is_copy and entry.is_quantized and parts[0].name in self._published:
            # bitsandbytes' settings are text, of any length.
            parts = [parts[0]._replace(shape=self._published[parts[0].name])]
        if all(self._published.get(part.name) == part.shape for part in parts):
            self.parts[entry] = parts
            del self._wanted[entry]

    def _load(self, prefix: str) -> None:
        inventory = self._inventory
        own = inventory.entries_of(prefix)
        offered = {
            name.removeprefix(_PEFT_PREFIX).removeprefix(prefix): name
            for name in self._spare()
            if name.removeprefix(_PEFT_PREFIX).startswith(prefix)
        }
        shapes = {short: self._published[name] for short, name in offered.items()}
        filled = self.names().keys()
        for conversion in _loader.conversions(inventory.architectures[prefix], offered, own):
            sources = {short: offered[short] for short in conversion.sources}
            made = conversion.made_shapes(shapes)
            if not made or not made.keys() <= own.keys():
                continue
            targets = {name: own[name] for name in made}
            if conversion.converter is None and own[conversion.target] in self._wanted:
                entry = own[conversion.target]
                if self._is_whole[entry]:
                    self._take(entry, [entry.named(*sources.values())])
            elif not any(
                e in self._wanted or e in self.parts or e in filled for e in targets.values()
            ):
                self.unneeded.update(sources.values())  # all that it makes is ignored
            elif all(
                entry in self._wanted and self._is_whole[entry] and entry.shape == made[name]
                for name, entry in targets.items()
            ):
                self._convert(Loaded(conversion, sources, targets), conversion.trace(shapes, made))

    def _convert(self, loaded: Loaded, traced: Mapping[str, list[Part]] | None) -> None:
        for name, entry in loaded.targets.items():
            del self._wanted[entry]
            if traced:
                self.parts[entry] = [p._replace(name=loaded.sources[p.name]) for p in traced[name]]
        if not traced:
            self.loaded.append(loaded)

    def _take_other_names(self, as_named: Mapping[Entry, list[Part]]) -> None:
        """A `rename` may have mended names that the trainer now gets right, and a trainer may have
        published the module's own names."""
        spare = self._spare() if self._wanted else set()
        for entry, wanted in list(self._wanted.items()):
            others = [as_named[entry], [entry.named(entry.name)]] if self._is_whole[entry] else []
            others += [[entry.named(_PEFT_PREFIX + entry.name)]] if others else []
            for parts in (wanted, *others):
                if entry in self._wanted and all(part.name in spare for part in parts):
                    self._take(entry, parts)

    def _excuse(self) -> None:
        """Leaves out what the model's loader would."""
        placeless = self._published.keys() - self.asked_for()
        for prefix, architecture in self._inventory.architectures.items():
            for pattern in (
                getattr(architecture.model, "_keys_to_ignore_on_load_unexpected", None) or ()
            ):
                self.unneeded |= {
                    name for name in placeless if re.search(pattern, name.removeprefix(prefix))
                }
        self.unneeded |= {name for name in placeless if EXTRA_STATE in name}
        is_adapter_file = all(name.startswith(_PEFT_PREFIX) for name in self._published) and any(
            entry.adapter_of for entry in self.parts
        )
        if is_adapter_file:
            _log.warning(
                "only an adapter's file is published, so the base weights and lora_alpha stay as "
                "this engine has them"
            )
        for entry, parts in list(self._wanted.items()):
            is_absent = not any(part.name in self._published for part in parts)
            if is_absent and EXTRA_STATE in entry.name:
                _log.warning("%r is not published, and stays as it is", entry.name)
            elif not (is_absent and is_adapter_file and (entry.is_copy or not entry.adapter_of)):
                continue
            self.left_alone += [part.name for part in parts]
            del self._wanted[entry]


def _place_of(entry: Entry) -> object:
    return entry if entry.is_copy else id(entry.current())
