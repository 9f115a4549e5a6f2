"""Publishes or subscribes a whole `torch.nn.Module`, with no layout described by hand.

It covers plain modules, DDP, FSDP1 and FSDP2, DeepSpeed's ZeRO, tensor-parallel DTensors, buffers
and other saved state, tied weights, wrappers, fused experts, LoRA and QLoRA.
"""

from weightwire.torch._publisher import Publisher
from weightwire.torch._subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
