"""Hugging Face safetensors checkpoints, in the place of a trainer or of an engine."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from weightwire import _core, _logs
from weightwire._errors import UsageError
from weightwire._options import (
    PublisherOptions,
    SubscriberOptions,
    fill,
    require_text,
    seconds,
    sync_seconds,
)
from weightwire._publisher import Ticket
from weightwire._records import CheckpointTensor, SavedCheckpoint, Status
from weightwire._subscriber import ProgressCallback, progress_callback
from weightwire._views import dtype_number

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class CheckpointPublisher:
    """Reads and publishes the checkpoint at `path`, from host memory.

    That is a file, a folder, or the last complete one of the numbered folders in it. `serve_as`
    casts the float32 tensors. It keeps routers, scales and those that match a shell-style pattern
    of `keep_float32`, which engines may declare in either dtype. With `watch`, `poll` looks for
    later checkpoints, which count as complete once their files have not changed for `settle_time`.
    Calls from several threads take turns.
    """

    def __init__(
        self,
        address: str,
        path: str | os.PathLike[str],
        *,
        serve_as: object = None,
        allow_nonfinite: bool = False,
        watch: bool = False,
        settle_time: float = 1,
        keep_float32: Iterable[str] = (),
        **options: Unpack[PublisherOptions],
    ) -> None:
        _logs.forward()
        self._lock = threading.Lock()
        patterns = [keep_float32] if isinstance(keep_float32, str) else keep_float32
        self._core = _core.CheckpointPublisher(
            require_text("the address", address),
            os.fsencode(path),
            fill(_core.PublisherOptions(), options),
            dtype_number("serve_as", serve_as),
            allow_nonfinite,
            watch,
            seconds(settle_time),
            [require_text("a pattern in keep_float32", each) for each in patterns],
        )
        self._close = weakref.finalize(self, _close, self._core, self._lock)

    @contextlib.contextmanager
    def _open(self) -> Iterator[_core.CheckpointPublisher]:
        with self._lock:
            if not self._close.alive:
                raise UsageError("the checkpoint publisher is closed")
            yield self._core

    @property
    def address(self) -> str:
        """Where engines connect, with the real port."""
        with self._open() as core:
            return core.address()

    @property
    def current(self) -> Path:
        """The checkpoint that was published last."""
        with self._open() as core:
            return Path(os.fsdecode(core.current()))

    @property
    def ticket(self) -> Ticket:
        """That of `current`."""
        with self._open() as core:
            return Ticket(core.ticket())

    def status(self) -> Status:
        """The committed version, and how each replica stands."""
        with self._open() as core:
            return core.status()

    def poll(self) -> Ticket | None:
        """Publishes a later checkpoint, if one is complete. A bad one is logged and skipped."""
        with self._open() as core:
            ticket = core.poll()
        return None if ticket is None else Ticket(ticket)

    def close(self) -> None:
        """As `Publisher.close`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close(core: _core.CheckpointPublisher, lock: threading.Lock) -> None:
    with lock:
        core.close()


def list_checkpoint_tensors(path: str | os.PathLike[str]) -> list[CheckpointTensor]:
    """The tensors of the checkpoint that `CheckpointPublisher` would serve from `path`, by name."""
    _logs.forward()
    return _core.list_checkpoint_tensors(os.fsencode(path))


def save_checkpoint(
    address: str,
    folder: str | os.PathLike[str],
    timeout: float | None = None,
    at_least: int | None = None,
    *,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[SubscriberOptions],
) -> SavedCheckpoint:
    """Writes the newest step, or one that is `at_least` that step, to model.safetensors in
    `folder`. The file is replaced whole or not at all. `timeout` is for each wait. By default that
    is 600 s, which begin again for a load that has come further."""
    _logs.forward()
    native = fill(_core.SubscriberOptions(), options)
    address = require_text("the address", address)
    return _core.save_checkpoint(
        address,
        os.fsencode(folder),
        native,
        sync_seconds(timeout),
        at_least,
        progress_callback(on_progress),
    )
