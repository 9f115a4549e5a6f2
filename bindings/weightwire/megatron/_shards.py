"""What one rank holds of a Megatron-Core model, and which of that it is the one to publish.

Each element has one publisher. Of ranks that hold it alike by tensor or pipeline parallelism, that
is the one that would write it to a checkpoint. Its data-parallel copies then share the tensor out.
Under the distributed optimizer each takes the run that it updates itself, which is current as soon
as the optimizer has stepped, whether or not the others' runs have been gathered.
"""

import bisect
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import Float16Module

from weightwire._errors import LayoutError, UsageError
from weightwire._views import memory_of
from weightwire.megatron._names import Stored
from weightwire.torch._boxes import Box, boxes_of_run

#: Copies share a tensor out in whole blocks of FP8's rows.
_ROWS_TOGETHER = 128


class Live(NamedTuple):
    """A parameter or a buffer."""

    path: str
    current: Callable[[], torch.Tensor]
    is_parameter: bool


class Shard(NamedTuple):
    stored: Stored
    live: Live
    #: What this rank publishes of it, which may be nothing.
    boxes: list[Box]


class Chunk:
    """One stage of a virtual pipeline, or all of a rank's model, as it is trained."""

    def __init__(self, given: Any) -> None:
        self._ddp = given if isinstance(given, DistributedDataParallel) else None
        self.model = given
        while isinstance(self.model, DistributedDataParallel | Float16Module):
            self.model = self.model.module
        if not all(hasattr(self.model, each) for each in ("sharded_state_dict", "pg_collection")):
            raise UsageError(
                f"a {type(self.model).__name__} is no Megatron-Core GPT model; give the model or "
                "the list of its chunks, bare or in Megatron's DistributedDataParallel"
            )
        self.require_optimizer_in_view()
        #: For each parameter of the distributed optimizer, the addresses that this rank updates.
        self._updated: dict[int, range] = {}
        #: Whether parameters are stale after a step, in a way that no one rank's run covers.
        self._must_gather = False
        if self._ddp is not None:
            self._find_updated_runs(self._ddp)

    def require_optimizer_in_view(self) -> None:
        if self._ddp is None and any(hasattr(p, "main_grad") for p in self.model.parameters()):
            raise LayoutError(
                "the model is inside Megatron's DistributedDataParallel, whose optimizer may leave "
                "parameters stale after a step; make a publisher of that wrapper"
            )

    def finish_gathering(self) -> None:
        if self._must_gather and self._ddp is not None:
            self._ddp.start_param_sync(force_sync=True)

    def live_tensors(self) -> Iterator[Live]:
        for prefix, module in self.model.named_modules():
            for table in (module._parameters, module._buffers):
                for key in (key for key, tensor in table.items() if tensor is not None):
                    find = functools.partial(table.__getitem__, key)
                    yield Live(f"{prefix}.{key}".lstrip("."), find, table is module._parameters)

    def shards(self) -> list[Shard]:
        """Raises a LayoutError unless they are views of the model, and cover all that trains."""
        saved = list(self._sharded_tensors())  # first, since it moves routers' biases to float32
        lives = sorted(
            ((memory_of(each.path, _plain(each)).span, each) for each in self.live_tensors()),
            key=lambda pair: (pair[0].start, pair[0].stop),
        )
        starts, found = [span.start for span, _ in lives], []
        uncovered = {span: len(span) for span, each in lives if each.current().requires_grad}
        for sharded in saved:
            span = memory_of(sharded.key, sharded.data).span
            whole, live = lives[bisect.bisect_right(starts, span.start) - 1]
            if (
                span.start not in whole
                or span.stop > whole.stop
                or not sharded.data.is_contiguous()
            ):
                raise LayoutError(f"cannot use {sharded.key!r}: Megatron saves it from a copy")
            uncovered[whole] = uncovered.get(whole, 0) - len(span)
            found.append(self._shard_of(sharded, live, span))
        for span, live in lives:
            if uncovered.get(span, 0) > 0:
                raise LayoutError(f"{live.path!r} trains, and is not in the model's checkpoints")
        return found

    def _sharded_tensors(self) -> Iterator[Any]:
        # Layers then have their numbers in their keys, and only experts are stacked.
        metadata = {"dp_cp_group": self.model.pg_collection.dp_cp, "non_homogeneous_layers": True}
        for value in self.model.sharded_state_dict(metadata=metadata).values():
            if isinstance(value, ShardedTensorFactory):
                yield from value.build()
            elif isinstance(value, ShardedTensor):
                yield value

    def _shard_of(self, sharded: Any, live: Live, span: range) -> Shard:
        stacked, data = sharded.prepend_axis_num, sharded.data.detach()
        expert = sharded.global_offset[0] if stacked else None
        stored = Stored(sharded.key, expert, tuple(sharded.global_shape[stacked:]))
        *other_replicas, replica = sharded.replica_id
        if any(other_replicas):
            return Shard(stored, live, [])
        if (updated := self._updated.get(id(live.current()))) is not None:
            first, last = (
                (min(max(address, span.start), span.stop) - span.start) // data.itemsize
                for address in (updated.start, updated.stop)
            )
        else:
            groups = self.model.pg_collection
            copies = (groups.expt_dp if stacked else groups.dp_cp).size()
            first, last = _even_share(stored, tuple(data.shape), replica, copies)
        corner = sharded.global_offset[stacked:]
        boxes = [
            Box(tensor, tuple(map(sum, zip(offset, corner, strict=True))))
            for tensor, offset in boxes_of_run(data.view(-1)[first:last], tuple(data.shape), first)
        ]
        return Shard(stored, live, boxes)

    def _find_updated_runs(self, ddp: Any) -> None:
        config = ddp.ddp_config
        if getattr(config, "reuse_grad_buf_for_mxfp8_param_ag", False):
            raise LayoutError("parameters share their memory with gradients; keep them in 16 bits")
        for group in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
            if (
                getattr(group, "num_optimizer_shards", config.use_distributed_optimizer or None)
                is None
            ):
                # The layer-wise optimizer gives whole parameters to ranks, by a plan of its own.
                self._must_gather |= config.overlap_param_gather
                continue
            size = group.intra_distributed_optimizer_instance_size
            for bucket in group.buckets:
                own = bucket.param_data.chunk(size)[group.intra_distributed_optimizer_instance_rank]
                addresses = range(own.data_ptr(), own.data_ptr() + own.nbytes)
                self._updated.update({id(each): addresses for each in bucket.params_list})


def _plain(live: Live) -> torch.Tensor:
    tensor = live.current()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise LayoutError(
            f"cannot use {live.path!r}, a {type(tensor).__name__}; keep parameters plain, with no "
            "--fp8-param-gather, FSDP or weight sharding beyond tensor parallelism"
        )
    return tensor


def _even_share(stored: Stored, shape: tuple[int, ...], copy: int, copies: int) -> tuple[int, int]:
    """The elements that one data-parallel copy takes. Small tensors go to different copies."""
    turn = (copy + zlib.crc32(f"{stored.key}{stored.expert}".encode())) % copies
    rows = shape[0] if shape else 1
    blocks = math.ceil(rows / _ROWS_TOGETHER)
    first, last = (min(blocks * each // copies * _ROWS_TOGETHER, rows) for each in (turn, turn + 1))
    return first * math.prod(shape[1:]), last * math.prod(shape[1:])
