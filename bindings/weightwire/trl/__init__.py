"""TRL's GRPO trainers, which feed `vllm serve` through weightwire and never pause it.

    from weightwire.trl import GRPOTrainer  # in the place of trl's; or AsyncGRPOTrainer

Start the server with the address at which the trainer is to listen:

    vllm serve MODEL --weight-transfer-config.backend=weightwire \\
        --additional-config.weightwire.address=HOST:PORT \\
        --additional-config.weightwire.before_trainer=hold
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightwire.trl._async_grpo import AsyncGRPOTrainer
    from weightwire.trl._grpo import GRPOTrainer

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer"]

_MODULES = {"AsyncGRPOTrainer": "_async_grpo", "GRPOTrainer": "_grpo"}


def __getattr__(name: str) -> object:
    """Each is imported when it is asked for, since they need different releases and packages."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
