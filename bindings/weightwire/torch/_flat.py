"""The parameters of DeepSpeed's ZeRO-3 and of FSDP1, whose modules hold only placeholders."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from weightwire._errors import LayoutError
from weightwire._views import is_instance
from weightwire.torch._boxes import FlatShard


class Flattened(NamedTuple):
    """One of FSDP1's parameters: that `number` in the flat parameter of `handle`."""

    handle: Any
    number: int

    def storage(self) -> torch.Tensor:
        """The rank's shard of all. The flat parameter itself may point to a gathered copy."""
        flat = self.handle.flat_param
        return getattr(flat, "_local_shard", flat.data)

    def shard(self) -> FlatShard:
        flat = self.handle.flat_param
        info, shape = flat._shard_param_infos[self.number], flat._shapes[self.number]
        # With use_orig_params, some of one flat parameter's may be frozen.
        trains = (flat._params[self.number] if flat._params else flat).requires_grad
        first, count = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
        run = self.storage().detach()[first : first + count]
        start = info.intra_param_start_idx or 0
        group = self.handle.process_group if self.handle.uses_sharded_strategy else None
        return FlatShard(shape, run, start, group, trains)


def is_fsdp1(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def flattened_in(root: torch.nn.Module) -> dict[torch.nn.Module, dict[str, Flattened]]:
    """For each module under an FSDP1 wrapper, the parameters that it had."""
    outermost = getattr(root, "_orig_mod", root)
    if is_fsdp1(outermost):
        from torch.distributed.fsdp._runtime_utils import _lazy_init

        # The first forward pass would do this, and it moves offloaded shards and casts buffers.
        with torch.inference_mode(False):
            _lazy_init(outermost, outermost)
    found: dict[torch.nn.Module, dict[str, Flattened]] = defaultdict(dict)
    for module in root.modules():
        if not is_fsdp1(module) or module._handle is None:
            continue
        flat = module._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise LayoutError("FSDP1 over DTensors is not supported; use fully_shard(), FSDP2")
        if not all(flat._contiguities):
            raise LayoutError("FSDP1 has flattened parameters that are not contiguous")
        for index, info in enumerate(flat._param_infos):
            found[info.module][info.param_name] = Flattened(module._handle, index)
        for tie in flat._shared_param_infos:
            found[tie.module][tie.param_name] = found[tie.prim_module][tie.prim_param_name]
    return dict(found)


def is_partitioned(parameter: object) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def partition_of(path: str, find: Callable[[], Any]) -> Callable[[], FlatShard]:
    """For a parameter of ZeRO-3, whose partitions are equal, and padded at the end."""
    parameter = find()
    if getattr(parameter.ds_tensor, "final_location", None) == "nvme":
        raise LayoutError(f"cannot use {path!r}: ZeRO-3 keeps it on NVMe; offload to the CPU")
    if hasattr(parameter.ds_tensor, "ds_quant_scale"):
        raise LayoutError(
            f"cannot use {path!r}: ZeRO++ has quantised it; turn off "
            "zero_quantized_nontrainable_weights"
        )
    group = parameter.ds_process_group or dist.group.WORLD
    start = dist.get_rank(group) * parameter.ds_tensor.numel()

    def shard() -> FlatShard:
        now = find()
        run = now.ds_tensor.detach()[: max(now.ds_numel - start, 0)]
        return FlatShard(now.ds_shape, run, start, group, now.requires_grad)

    return shard
