"""Engine tensors that an install cannot write in place. Each is filled from a buffer afterwards.

The audit reads the buffers, and not what is filled from them. So a tensor's memory is filled anew
at every update, which also undoes any damage to it.
"""

from collections.abc import Callable, Mapping

import torch

from weightwire import PublishedTensor
from weightwire._errors import LayoutError
from weightwire.torch._boxes import Box, local_part
from weightwire.torch._entry import Entry
from weightwire.torch._matching import Loaded
from weightwire.torch._tracing import box_of

_NARROW = (torch.bfloat16, torch.float16)


def needs_rounding(published: PublishedTensor, held: torch.dtype) -> bool:
    """Whether a loader would cast it, and an install cannot."""
    served = getattr(torch, published.dtype, torch.uint8)
    if str(held) in (str(served), f"torch.{published.also_served_as}"):
        return False
    is_widened = held == torch.float32 and served in _NARROW
    return not is_widened and all(d.is_floating_point and d.itemsize > 1 for d in (served, held))


class Fillers:
    """Each method returns the buffers to declare, on `device`."""

    def __init__(self, published: Mapping[str, PublishedTensor], device: torch.device) -> None:
        self._published, self._device = published, device
        self._always: list[Callable[[], object]] = []
        #: For state that is no memory, by the name whose change calls for it.
        self._on_change: dict[str, Callable[[], object]] = {}
        #: Where each entry that is filled had its memory when it last was.
        self._addresses: dict[Entry, int] = {}
        self.rounded_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._always or self._on_change)

    @torch.no_grad()
    def fill(self, changed: Callable[[], list[str]]) -> None:
        for fill in self._always:
            fill()
        for name in self._on_change.keys() & changed() if self._on_change else ():
            self._on_change[name]()

    def stored(self, entry: Entry, name: str) -> Box:
        box = self._whole(name)
        self._on_change[name] = lambda: entry.store(box.tensor) if entry.store else None
        return box

    def moved(self) -> list[Entry]:
        return [entry for entry, at in self._addresses.items() if _address_of(entry) != at]

    def follow(self) -> None:
        """Takes the entries' memory as it is now. It holds nothing until the next `fill`."""
        self._addresses = {entry: _address_of(entry) for entry in self._addresses}

    def rounded(self, tied: list[Entry], dtype: torch.dtype) -> torch.Tensor:
        """It is laid out as the local part of each entry. A module may untie those later."""
        buffer = local_part(tied[0].current()).detach().to(dtype, copy=True)
        self.rounded_bytes += buffer.nbytes
        self._addresses |= {entry: _address_of(entry) for entry in tied}

        def fill() -> None:
            # Places are found each time, since views would keep a suspended engine's memory alive.
            for entry in {_address_of(each): each for each in tied}.values():
                local_part(entry.current()).detach().copy_(buffer)

        self._always.append(fill)
        return buffer

    def checked(self, entry: Entry, name: str, owner: Entry) -> Box:
        """For another view of `owner`'s memory, as PEFT makes to tie adapters."""
        box = self._whole(name)

        def check() -> None:
            own = local_part(entry.current())
            if not torch.equal(own, box.tensor.to(own.dtype)):
                raise LayoutError(
                    f"{owner.name!r} and {entry.name!r} share memory here, and differ on the "
                    "trainer; untie them"
                )

        self._always.append(check)
        return box

    def converted(self, loaded: Loaded) -> dict[str, Box]:
        boxes = {name: self._whole(name) for name in loaded.sources.values()}

        def fill() -> None:
            given = {short: boxes[name].tensor for short, name in loaded.sources.items()}
            for name, values in loaded.conversion.run(given).items():
                for place, offset in loaded.targets[name].held():
                    place.copy_(box_of(values, offset, place.shape))

        self._addresses |= {entry: _address_of(entry) for entry in loaded.targets.values()}
        self._always.append(fill)
        return boxes

    def _whole(self, name: str) -> Box:
        published = self._published[name]
        dtype = getattr(torch, published.dtype)
        buffer = torch.empty(published.shape, dtype=dtype, device=self._device)
        return Box(buffer, (0,) * buffer.ndim)


def _address_of(entry: Entry) -> int:
    return int(local_part(entry.current()).data_ptr())
