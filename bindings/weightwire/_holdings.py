"""The tensors that a publisher or a subscriber was given. It keeps their memory alive, and notices
when a torch tensor has left it, which the C++ library cannot see."""

import bisect
import itertools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from weightwire._errors import LayoutError, UsageError, refuse_layout
from weightwire._views import View, is_instance, memory_of

#: From, to, and how many bytes.
Relocation = tuple[int, int, int]


@dataclass(eq=False)
class _Holding:
    name: str
    view: View
    #: Gives the torch tensor that is in use now.
    current: Callable[[], Any] | None

    def has_moved(self) -> bool:
        return self.current is not None and self.current().data_ptr() != self.view.address


class Holdings:
    def __init__(self) -> None:
        self._held: dict[object, _Holding] = {}
        self.torch_gpu: int | None = None

    def hold(self, name: str, tensor: Any, view: View | None = None) -> None:
        """`view` is that of `tensor`, if the caller has it."""
        if is_instance(tensor, "torch", "Tensor"):
            # A view stays behind when the tensor that it was taken from moves.
            base = tensor if tensor._base is None else tensor._base
            self.watch(name, lambda: base, key=id(base))
        else:
            view = view or memory_of(name, tensor)
            self._held[view.address, view.form] = _Holding(name, view, None)

    def watch(self, name: str, current: Callable[[], Any], key: object) -> None:
        view = memory_of(name, current())
        if view.span:
            # If it has moved since it was first given, both places are in use.
            self._held.setdefault((key, view.address), _Holding(name, view, current))
            self.torch_gpu = view.gpu

    def release_watched(self) -> None:
        """Lets torch free what it has. The next follow() holds it again."""
        for held in self._held.values():
            if held.current:
                held.view = replace(held.view, owner=None)

    def clear(self) -> None:
        self._held.clear()

    def stream(self, given: Any) -> int:
        """A CUDA stream's handle. The default is torch's current one, for its tensors."""
        if given is None:
            if self.torch_gpu is None:
                return 0
            return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.torch_gpu))
        if hasattr(given, "__cuda_stream__"):
            return int(given.__cuda_stream__()[1])
        handle = getattr(given, "cuda_stream", getattr(given, "ptr", given))
        if not isinstance(handle, int) or handle < 0:
            raise UsageError(f"{given!r} is no stream; give a CUDA stream, or its handle as an int")
        return handle

    def require_in_place(self, call: str) -> None:
        refuse_moved(call, [held.name for held in self._held.values() if held.has_moved()])

    def follow(
        self,
        moves: Iterable[tuple[object, object]] | None,
        rebind: Callable[[list[Relocation]], None],
    ) -> None:
        """Calls `rebind` for pairs of old and new tensors, or for the torch tensors that have
        moved. If that succeeds, it lets the old memory go."""
        if moves is None:
            self._follow_watched(rebind)
            return
        tensors = list(moves)
        pairs = [
            (f"move {i}", memory_of(f"move {i}", old), memory_of(f"move {i}", new))
            for i, (old, new) in enumerate(tensors)
        ]
        rebind(_relocations(pairs))
        names = [name for name, _, _ in pairs]
        spans = [old.span for _, old, _ in pairs]
        # Among the old tensors that begin at or before an address, the one that reaches furthest.
        olds = sorted((span.start, span.stop, i) for i, span in enumerate(spans))
        starts = [start for start, _, _ in olds]
        furthest = list(itertools.accumulate(((stop, i) for _, stop, i in olds), max))
        for key in list(self._held):
            span = self._held[key].view.span
            if span and (before := bisect.bisect_right(starts, span.start)):
                stop, i = furthest[before - 1]
                if span.stop <= stop:
                    names[i] = self._held.pop(key).name
        for name, (_, new), (_, _, view) in zip(names, tensors, pairs, strict=True):
            self.hold(name, new, view)

    def _follow_watched(self, rebind: Callable[[list[Relocation]], None]) -> None:
        now = {
            held: memory_of(held.name, held.current()) if held.current else held.view
            for held in self._held.values()
        }
        relocations = _relocations([(held.name, held.view, view) for held, view in now.items()])
        if relocations:
            rebind(relocations)
        for held, view in now.items():
            held.view = view


def refuse_moved(call: str, names: list[str]) -> None:
    if names:
        shown = ", ".join(map(repr, names[:5]))
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise LayoutError(
            f"{call} would use abandoned memory: the storage of {shown}{more} has moved, as with "
            ".to() or load_state_dict(assign=True); call rebind(), or change weights in place"
        )


def _relocations(moves: list[tuple[str, View, View]]) -> list[Relocation]:
    """Ranges that do not overlap, for those of `moves` that go anywhere."""
    problems = [
        f"{name!r} was {old.form}, and is {new.form}; make a new publisher or subscriber"
        for name, old, new in moves
        if old.form != new.form
    ]
    ranges: list[tuple[str, range, int]] = []
    spans = [(name, old.span, new.address - old.address) for name, old, new in moves]
    for name, span, shift in sorted(spans, key=lambda move: move[1].start):
        if ranges and span and span.start in ranges[-1][1]:
            other, joined, other_shift = ranges[-1]
            if shift != other_shift:
                problems.append(f"{other!r} and {name!r} shared memory, and no longer do; tie them")
            ranges[-1] = (other, range(joined.start, max(joined.stop, span.stop)), other_shift)
        elif span:
            ranges.append((name, span, shift))
    refuse_layout("cannot rebind", problems)
    return [(span.start, span.start + shift, len(span)) for _, span, shift in ranges if shift]
