from collections.abc import Mapping
from typing import Any
from unittest import mock

import trl
from trl.generation import vllm_generation

from weightwire import UsageError
from weightwire.trl._feed import Feed, Feeding, Server
from weightwire.trl._hooks import require_hooks


class GRPOTrainer(Feeding, trl.GRPOTrainer):
    """TRL's trainer, for `use_vllm=True` and `vllm_mode="server"`. It publishes global steps.

    `weightwire` has keywords for `weightwire.torch.Publisher`, and two more. `address` is where
    rank 0 listens, if not at the one that the server was given. `timeout` is how many seconds the
    server may take to serve a step (600).
    """

    def __init__(
        self, *args: Any, weightwire: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        generation = getattr(vllm_generation, "VLLMGeneration", object)
        client = getattr(vllm_generation, "VLLMClient", object)
        require_hooks(
            [
                (vllm_generation, "VLLMClient", generation),
                (client, "init_communicator", generation),
                (generation, "sync_weights", trl.GRPOTrainer),
            ]
        )
        self._feed = Feed(self, weightwire)

        def check_server(made: Any, *_: object, **__: object) -> None:
            """In the place of an NCCL group. TRL's next call would fail with no remedy."""
            Server(made.base_url).settings()

        with (
            mock.patch.object(client, "init_communicator", check_server),
            # TRL 1.21 calls these too. Loading an adapter into vLLM would take its own sync.
            mock.patch.object(client, "_check_weight_transfer", check_server, create=True),
            mock.patch.object(
                vllm_generation, "select_adapter_sync", return_value=False, create=True
            ),
        ):
            super().__init__(*args, **kwargs)
        if not self.args.use_vllm or self.args.vllm_mode != "server":
            raise UsageError('weightwire feeds a server; set use_vllm=True and vllm_mode="server"')
        require_hooks([(self, "_last_loaded_step", trl.GRPOTrainer)])
        self._feed.connect(lambda: Server(self.vllm_generation.vllm_client.base_url))
        self.vllm_generation.sync_weights = self._feed.publish
        self.add_callback(self._feed)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As TRL's."""
        # TRL would take a run that resumes at the step it last sent for one that has been sent.
        self._last_loaded_step = -1
        return super().train(*args, **kwargs)
