"""One tensor of a module's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from weightwire._holdings import Holdings
from weightwire._views import memory_of
from weightwire.torch._boxes import Box, Cut, Part, boxes_of, local_part


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter, a persistent buffer, or state that a module keeps elsewhere."""

    #: Its name with all wrappers, and without.
    path: str
    name: str
    #: Gives it anew, since a module may be given another.
    current: Callable[[], Any]
    is_parameter: bool = False
    #: The module that has it.
    owner: Any = None
    #: The PEFT layers that add to it, innermost first, and the one to whose adapters it belongs.
    layers: list[Any] = dataclasses.field(default_factory=list)
    adapter_of: Any = None
    #: Whether its bits are quantised values or their scales, which no cast may touch.
    is_quantized: bool = False
    #: Whether `current` makes a new tensor each time. An engine then hands its values to `store`.
    is_copy: bool = False
    store: Callable[[torch.Tensor], None] | None = None
    #: The tensor that its memory moves with, if that is not its own.
    storage: Callable[[], torch.Tensor] | None = None
    shape: tuple[int, ...] = dataclasses.field(init=False)
    dtype: torch.dtype = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        tensor = self.current()
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype

    def named(self, name: str) -> Part:
        """All of it, as a logical tensor."""
        return Part.all_of(name, Cut.whole(self.shape))

    def watch(self, holdings: Holdings) -> None:
        if self.storage:
            storage = self.storage
            holdings.watch(self.path, storage, key=storage().data_ptr())
        else:
            holdings.watch(self.path, lambda: local_part(self.current()), key=self)

    def held(self, memory: torch.Tensor | None = None) -> list[Box]:
        """This rank's boxes of it, or of `memory`, which is laid out as its local part."""
        tensor = self.current()
        # It refuses what has no memory to take views of.
        memory_of(self.path, local_part(tensor) if memory is None else memory)
        return boxes_of(self.path, tensor, memory)

    def follow(self, other: Entry) -> None:
        """Takes the tensor that a later walk of the module has found under its name."""
        self.current, self.owner, self.store = other.current, other.owner, other.store
        self.layers, self.adapter_of = other.layers, other.adapter_of


def collisions(parts: Iterable[tuple[Entry, Part]]) -> list[str]:
    first: dict[tuple[str, tuple[int, ...]], Entry] = {}
    return [
        f"{other.path!r} and {entry.path!r} both become {part.name!r}; change `rename`"
        for entry, part in parts
        if (other := first.setdefault((part.name, part.offset), entry)) is not entry
    ]


def nothing_of(part: Part, dtype: torch.dtype) -> Box:
    """An empty box, for a rank that holds none of a logical tensor. A scalar has none."""
    dimensions = len(part.shape)
    return Box(torch.empty([0] * dimensions, dtype=dtype, device="cpu"), (0,) * dimensions)
