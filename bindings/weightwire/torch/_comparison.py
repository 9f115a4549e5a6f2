"""Compares a module with a checkpoint, by what the model's own loader makes of that."""

import os

import torch

import weightwire
from weightwire import Comparison
from weightwire.torch._entry import Entry
from weightwire.torch._files import read_tensor
from weightwire.torch._inventory import Inventory
from weightwire.torch._matching import Matching
from weightwire.torch._patterns import Patterns, Rename
from weightwire.torch._tracing import box_of


def compare(
    inventory: Inventory,
    declared: set[Entry],
    path: str | os.PathLike[str],
    rename: Rename | None,
    checkpoint_names: bool,
) -> Comparison:
    """It covers the entries that are not `declared` too."""
    stored = {each.name: each for each in weightwire.list_checkpoint_tensors(path)}
    shapes = {name: each.shape for name, each in stored.items()}
    matching = Matching(inventory, shapes, Patterns("ignore", ()), rename, checkpoint_names)
    different = set()
    for entry, parts in matching.parts.items():
        held = entry.held()
        for part in parts:
            saved = read_tensor(stored[part.name])
            if not all(_holds(box, box_of(saved, at, box.shape)) for box, at in part.boxes(held)):
                different.add(entry.name)
    for conversion, sources, targets in matching.loaded:
        given = {short: read_tensor(stored[name]) for short, name in sources.items()}
        for name, saved in conversion.run(given).items():
            if not all(
                _holds(box, box_of(saved, at, box.shape)) for box, at in targets[name].held()
            ):
                different.add(targets[name].name)

    absent = matching.unfilled().values()
    different.update(entry.name for entry in matching.misshapen())
    places = {id(entry.current()) for entry in declared if not entry.is_copy}
    undeclared = {
        entry.name
        for entry in inventory.entries
        if entry not in declared and id(entry.current()) not in places
    }
    undeclared |= stored.keys() - matching.asked_for()
    by_path = {entry.path: entry.name for entry in inventory.entries}
    return Comparison(sorted(different), sorted(undeclared), sorted({by_path[p] for p in absent}))


def _holds(own: torch.Tensor, saved: torch.Tensor) -> bool:
    if own.dtype.is_floating_point and saved.dtype.is_floating_point:
        saved = saved.to(own.dtype)
    own_bytes, saved_bytes = (
        each.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for each in (own, saved)
    )
    return bool(own.dtype == saved.dtype and torch.equal(own_bytes, saved_bytes))
