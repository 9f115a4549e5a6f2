import time
from collections.abc import Mapping
from typing import Any

import trl

from weightwire import UsageError
from weightwire.trl._feed import Feed, Feeding, Server
from weightwire.trl._hooks import TESTED_RELEASES, require_hooks

if not hasattr(trl, "AsyncGRPOTrainer"):
    raise UsageError(f"TRL {trl.__version__} has no AsyncGRPOTrainer; {TESTED_RELEASES} have")


class AsyncGRPOTrainer(Feeding, trl.AsyncGRPOTrainer):
    """TRL's trainer, whose rollouts go on while the weights change. LoRA is always merged.

    `weightwire` is as for `GRPOTrainer`.
    """

    def __init__(
        self, *args: Any, weightwire: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        base = trl.AsyncGRPOTrainer
        require_hooks((base, name, base) for name in ("_sync_weight_merged", "_init_lora_sync"))
        self._feed = Feed(self, weightwire)
        super().__init__(*args, **kwargs)
        names = ("weight_transfer", "model_version", "rollout_worker", "vllm_client")
        require_hooks((self, name, base) for name in names)
        self.weight_transfer = None  # so that no NCCL group is made

        def find_server() -> Server:
            self.vllm_client.wait_for_server_ready()
            return Server(self.args.vllm_server_base_url)

        self._feed.connect(find_server)
        self.add_callback(self._feed)

    def _init_lora_sync(self, model: Any) -> bool:
        """Loading an adapter into vLLM would need a pause."""
        return False

    def _sync_weight_merged(self, began: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended. There is only the last."""
        self._feed.publish()
        # Only now, so that no rollout counts as newer than the weights that began it.
        if self.accelerator.is_main_process:
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
        return began, began, time.time()
