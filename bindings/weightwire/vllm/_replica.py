"""All ranks of one replica, as the engine core sees them.

The core joins as one more rank, which holds no tensors. So it learns what is ready with no message
to its workers. They take its calls in order, so one install falls between the same two batches on
every rank and pipeline stage. Data-parallel engines that share experts are one replica.
"""

import contextlib
import math
import os
import socket
import uuid
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

import torch

from weightwire import Error, PublishedTensor, State, Subscriber, Version
from weightwire._errors import refuse_layout
from weightwire.torch._patterns import Patterns
from weightwire.torch._ranks import Ranks
from weightwire.vllm._layout import MISMATCH
from weightwire.vllm._rank import Box, Reply, serve
from weightwire.vllm._settings import Settings


class Replica:
    """Making one changes nothing. Functions that wait are collective over `cores`."""

    def __init__(self, core: Any, cores: Ranks, settings: Settings, timeout: float) -> None:
        self._executor, self._cores, self.settings = core.model_executor, cores, settings
        self._parallel = core.vllm_config.parallel_config
        self._state = State.NEEDS_SYNC
        #: How often an audit has found drift, and why the ranks last failed to reach one version.
        self.drifts = 0
        self.trouble: Error | None = None
        published = cores.together(lambda: settings.query_tensors(timeout))
        ignored = Patterns("ignore", settings.ignore)
        _require_places(published, self._everywhere("trace", settings, published), ignored)
        self._unneeded = [tensor for tensor in published if ignored.matching(tensor.name)]

    def start(self) -> None:
        """Connects all ranks, and writes nothing."""
        cores, settings, parallel = self._cores, self.settings, self._parallel
        name = settings.options.get("replica")
        if name and cores.size == 1 and parallel.data_parallel_index:
            name += f"-{parallel.data_parallel_index}"
        name = name or f"vllm-{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"

        each = parallel.world_size + 1
        options = settings.options | {
            "replica": cores.gather(name)[0],
            "world_size": cores.size * each,
        }
        options["require_all"] = True
        self.own = Subscriber(settings.address, rank=(cores.rank + 1) * each - 1, **options)
        for tensor in self._unneeded:  # an empty view says that leaving it out is meant
            nothing = torch.empty([0] * len(tensor.shape), dtype=getattr(torch, tensor.dtype))
            self.own.add(tensor.name, nothing, tensor.shape)
        try:
            cores.together(self.own.start)
            self._everywhere("start", settings.address, cores.rank * each, options)
        except BaseException:
            self.close()
            raise

    def rehearse(self) -> None:
        self._everywhere("rehearse")

    def has_news(self) -> bool:
        """For any thread."""
        return self.own.ready() is not None or self.own.state != self._state

    def poll(self, needs_sync: bool) -> tuple[Version | None, bool]:
        """What all ranks can install, and whether they must `sync` instead."""
        before, self._state = self._state, self.own.state
        needs_sync |= self._state == State.NEEDS_SYNC
        if self._state == State.DISCONNECTED != before:
            # The trainer may have gone before it could pass on a rank's last word.
            needs_sync |= any(reply.version is None for reply in self._call("report"))
        return self._cores.agree(self.own.ready(), needs_sync)

    def begin_install(self, version: Version) -> Future[list[Reply]]:
        """It waits for nothing. Give the result to `served`."""
        with contextlib.suppress(Error):  # then this rank's state asks for a sync
            self.own.install(version)
        future: Future[list[Reply]] = self._executor.collective_rpc(
            serve, args=("install", version), non_block=True
        )
        return future

    def served(self, replies: list[Reply]) -> Version | None:
        """The version of all ranks, if they have one."""
        replies = self._of_all_cores(replies)
        self.drifts = sum(reply.drifts for reply in replies)
        # A sync that fails on one worker fails on all, with an error that names that one.
        shared = all(reply.error for reply in replies)
        self.trouble = _first_error(replies[:1] if shared else replies)
        versions = {reply.version for reply in replies}
        return versions.pop() if len(versions) == 1 else None

    def sync(self, timeout: float, at_least: int | None = None) -> Version | None:
        """Holds the engine for about `timeout` at most. A later call goes on from there."""
        version = self.served(self._call("sync", timeout, at_least))
        if self.trouble is None:
            with contextlib.suppress(Error):
                self.own.sync(timeout, at_least)
        return version

    def require_restorable(self, asleep: bool) -> None:
        _values(self._call("require_restorable", asleep))

    def suspend(self) -> None:
        self.own.suspend()
        _values(self._call("suspend"))

    def resume(self) -> None:
        _values(self._call("resume"))
        if self.own.state == State.SUSPENDED:
            self.own.resume()

    def close(self) -> None:
        self.own.close()
        self._call("shutdown")

    def _call(self, method: str, *args: object) -> list[Reply]:
        return list(self._executor.collective_rpc(serve, args=(method, *args)))

    def _everywhere(self, method: str, *args: object) -> list[Any]:
        return _values(self._of_all_cores(self._call(method, *args)))

    def _of_all_cores(self, replies: list[Reply]) -> list[Reply]:
        return [reply for each in self._cores.gather(replies) for reply in each]


def _first_error(replies: list[Reply]) -> Error | None:
    for number, reply in enumerate(replies):
        if reply.error:
            where = f"on worker {number}: " if len(replies) > 1 else ""
            return type(reply.error)(f"{where}{reply.error}")
    return None


def _values(replies: list[Reply]) -> list[Any]:
    if error := _first_error(replies):
        raise error
    return [reply.value for reply in replies]


def _require_places(published: list[PublishedTensor], traced: list[Any], ignored: Patterns) -> None:
    """A loader takes its share of a tensor that is too large, and says nothing."""
    held: dict[str, set[Box]] = defaultdict(set)
    for boxes, _ in traced:
        for name, each in boxes.items():
            held[name] |= each
    problems = []
    for tensor in published:
        size = sum(math.prod(shape) for _, shape in held[tensor.name])
        if size < math.prod(tensor.shape) and not ignored.matching(tensor.name):
            share = f"a place for only {size} elements" if size else "no place"
            problems.append(f"{tensor.name!r}, {list(tensor.shape)}, is published and has {share}")
    problems += ignored.idle(used for _, used in traced)
    refuse_layout(f"{MISMATCH}; see the option `ignore`", problems)
