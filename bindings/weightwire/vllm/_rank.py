"""The plug-in in a worker. It does what the engine core says, between two steps."""

import fnmatch
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

from weightwire import Error, PublishedTensor, State, Subscriber, UsageError, Version
from weightwire._subscriber import named_view
from weightwire._views import view_of
from weightwire.torch._patterns import Patterns
from weightwire.torch._ranks import Ranks
from weightwire.vllm._layout import Layout
from weightwire.vllm._rehearsal import rehearse
from weightwire.vllm._settings import Settings

_log = init_logger("vllm.weightwire")

#: An offset and a shape.
Box = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass
class Reply:
    value: Any = None
    error: Error | None = None
    version: Version | None = None
    drifts: int = 0


def serve(worker: Any, method: str, *args: object) -> Reply:
    """It never raises: vLLM would leave the other ranks' replies in its queues."""
    rank, reply = worker.weight_transfer_engine, Reply()
    rank.worker = worker
    try:
        with set_current_vllm_config(worker.vllm_config):
            reply.value = getattr(rank, method)(*args)
    except Error as error:
        reply.error = error
    except Exception as error:
        _log.exception("weightwire could not %s", method)
        reply.error = Error(repr(error))
    if rank.started:
        stats = rank.subscriber.stats()
        reply.version, reply.drifts = stats.version, stats.drifts
    return reply


class Rank(WeightTransferEngine):
    supports_draft_weight_update = False
    started = False
    worker: Any
    subscriber: Subscriber
    _reserve: torch.Tensor | None

    def reserve(self) -> None:
        """For a later join. The KV cache would take the memory for staging and the rehearsal."""
        sizes = [parameter.nbytes for parameter in self.model.parameters()]
        whole = max(sizes) * self.parallel_config.world_size_across_dp
        size = max(sum(sizes) // 8, 256 << 20) + whole + 2 * max(sizes)
        self._reserve = torch.empty(size, dtype=torch.uint8, device=self.device)

    def trace(
        self, settings: Settings, published: list[PublishedTensor]
    ) -> tuple[dict[str, set[Box]], Any]:
        """Returns the boxes that this rank holds, and the patterns that matched."""
        for layer in self.model.modules():
            if isinstance(layer, WeightReloadValidator):
                layer.validate_weight_reload()
        ignored = Patterns("ignore", settings.ignore)
        self._traced = Layout(self.worker, published, ignored)
        held: dict[str, set[Box]] = {}
        for piece in self._traced.pieces + self._traced.aliases:
            held.setdefault(piece.name, set()).add((piece.offset, tuple(piece.place.shape)))
        return held, ignored.used

    def start(self, address: str, first_rank: int, options: dict[str, Any]) -> None:
        layout = self._layout = self._traced
        self._reserve = None
        torch.accelerator.empty_cache()
        subscriber = Subscriber(address, rank=first_rank + self.worker.rank, **options)
        for piece in layout.pieces + layout.aliases:
            view = view_of(piece.name, piece.place, written=True)
            shape = layout.published[piece.name].shape
            subscriber._core.add(named_view(piece.name, view, shape, piece.offset))
        for weight in layout.followed:
            subscriber._holdings.watch(weight.path, weight.live, key=weight)
        subscriber.set_refresh_hook(self._refresh)
        subscriber.start()
        self.subscriber, self.started = subscriber, True

    def rehearse(self) -> None:
        layout = self._layout
        cache = getattr(self.worker.model_runner, "extensible_kv_cache", None)
        # It lends nothing here, and lifts the cap on torch's allocator.
        with kv_cache_lent_for_weight_update(
            cache, self.model, reclaimable=False, fail_if_short=False
        ):
            self._derives = rehearse(layout, self.worker)
        torch.accelerator.empty_cache()
        buffered = sum(each.nbytes for each in layout.buffers.values())
        if buffered > sum(each.nbytes for each in self.model.parameters()) // 8:
            _log.warning(
                "much of the model goes through buffers, which makes each update slow; if the "
                "trainer's dtype is wider than the engine's, give it serve_as"
            )
        _log.info(
            "weightwire has checked %d views against vLLM's loader. %d tensors of %.1f MiB go "
            "through buffers, and updates %s vLLM's post-load step.",
            len(layout.pieces) - len(layout.buffers),
            len(layout.buffers),
            buffered / 2**20,
            "end with" if self._derives else "do not need",
        )

    def report(self) -> None:
        """Every reply says how the rank stands."""

    def install(self, version: Version) -> None:
        self.subscriber.install(version)

    def sync(self, timeout: float, at_least: int | None) -> None:
        """vLLM's world is all workers of the replica, also across data-parallel engines."""
        workers = Ranks.on_gloo(get_world_group().cpu_group)
        self.subscriber.sync_replica(workers.gather, timeout, at_least)

    def require_restorable(self, asleep: bool) -> None:
        """Before the weights are discarded, by a sleep or by a reset."""
        kept = self.model_config.sleep_preserve_parameter_names if asleep else ()
        for weight in self._layout.left_alone:
            if not any(fnmatch.fnmatch(weight.path, pattern) for pattern in kept):
                remedy = "sleep at level 1, or name it in --sleep-preserve-parameter-names"
                raise UsageError(
                    f"nothing would restore {weight.path!r}, which is ignored; "
                    + (remedy if asleep else "publish it, or do not reset the weights")
                )

    def suspend(self) -> None:
        self.subscriber.suspend()

    def resume(self) -> None:
        if self.subscriber.state == State.SUSPENDED:
            self._layout.clear()
            self.subscriber.resume()

    def shutdown(self) -> None:
        if self.started:
            self.started = False
            self.subscriber.close()

    def _refresh(self, update: object, stream: int) -> None:
        """The worker's stream is the current one, and is the install's."""
        if self._derives:
            self._layout.derive()
        self.worker.model_runner.on_target_weights_replaced()

    def _only_through_the_core(self, *args: object) -> None:
        raise UsageError("call this on the LLM or the server, and not on its executor or workers")

    parse_init_info = init_transfer_engine = receive_weights = _only_through_the_core
    start_weight_update = finish_weight_update = _only_through_the_core
