"""Publishes a TRL trainer's model, and waits until the server that it samples from serves it."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import requests
import torch
import transformers
from accelerate.utils import broadcast_object_list

import weightwire
import weightwire.torch
from weightwire import UsageError, Version
from weightwire._options import seconds
from weightwire.vllm import BACKEND

_Value = TypeVar("_Value")

_FLAGS = (
    "start it with --weight-transfer-config.backend=weightwire "
    "--additional-config.weightwire.address=HOST:PORT "
    "--additional-config.weightwire.before_trainer=hold"
)
_POLL = 0.01


class Server:
    """For the main process."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def settings(self) -> tuple[str, str]:
        """The trainer's address as the server has it, and the server's dtype."""
        response = requests.get(f"{self._url}/server_info?config_format=json", timeout=60)
        config = response.json()["vllm_config"] if response.ok else {}
        backend = (config.get("weight_transfer_config") or {}).get("backend")
        address = ((config.get("additional_config") or {}).get(BACKEND) or {}).get("address")
        if backend != BACKEND or not address:
            raise UsageError(f"the vLLM server at {self._url} follows no trainer; {_FLAGS}")
        return address, config["model_config"]["dtype"].removeprefix("torch.")

    def wait_for(self, version: Version, timeout: float) -> None:
        deadline, label = time.monotonic() + timeout, "nothing, since it does not answer"
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(requests.RequestException, KeyError):  # it may be restarting
                label = requests.get(f"{self._url}/weight_info", timeout=left).json()[
                    "weight_version"
                ]
                if label == version.cache_key:
                    return
            time.sleep(_POLL)
        raise weightwire.TimeoutError(
            f"after {timeout:g} s the vLLM server at {self._url} serves {label}, and not step "
            f"{version.step}; its log says why, and so may `weightwire status`"
        )


class Feed(transformers.TrainerCallback):
    """Every rank has one, and makes each call. An error of the main process is raised on all.

    The publisher is made at the first `publish` of each training run, since that is when the model
    has been wrapped, moved and resumed. Each run is therefore an epoch of its own.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any] | None) -> None:
        self._trainer = trainer
        self._options = dict(options or {})
        self._timeout = seconds(self._options.pop("timeout", 600))
        self._address = self._options.pop("address", None)
        self.publisher: weightwire.torch.Publisher | None = None
        #: The last that was published.
        self.version: Version | None = None

    def connect(self, find_server: Callable[[], Server]) -> None:
        def ask() -> tuple[str, str]:
            self._server = find_server()
            return self._server.settings()

        address, self._dtype = self._on_main_process(ask)
        self._address = self._address or address

    def publish(self) -> None:
        """Returns once the server samples from the model as it is now."""
        step = self._trainer.state.global_step
        if self.publisher is None:
            model = self._trainer.model_wrapped
            defaults = {"serve_as": self._serve_as(model), "dequantize": True}
            self.publisher = weightwire.torch.Publisher(
                model, self._address, **defaults | self._options
            )
        goes_back = self.version is not None and step <= self.version.step
        ticket = self.publisher.rewind(step) if goes_back else self.publisher.publish(step)

        def wait() -> Version:
            version = ticket.wait("committed", self._timeout).version
            self._server.wait_for(version, self._timeout)
            ticket.wait("live", self._timeout)  # the URL may lead to one of several engines
            return version

        self.version = self._on_main_process(wait)

    def close(self) -> None:
        if self.publisher is not None:
            self.publisher.close()
        self.publisher = self.version = None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        """TRL would leave the server a step behind."""
        if self.version is not None and self.version.step != state.global_step:
            self.publish()

    def _serve_as(self, model: torch.nn.Module) -> str | None:
        """Float32 masters are cast on the way. The engine itself rounds anything else."""
        dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
        is_narrow = self._dtype in ("bfloat16", "float16")
        return (
            self._dtype
            if is_narrow and dtypes <= {torch.float32, getattr(torch, self._dtype)}
            else None
        )

    def _on_main_process(self, work: Callable[[], _Value]) -> _Value:
        outcome: list[Any] = [None]
        if self._trainer.accelerator.is_main_process:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[0] = error
        broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: _Value = outcome[0]
        return result


class Feeding:
    """What both trainers have. It comes before TRL's class among their bases."""

    _feed: Feed

    @property
    def publisher(self) -> weightwire.torch.Publisher | None:
        """None until the first weights have been sent. It stays open when training ends."""
        return self._feed.publisher

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As TRL's."""
        self._feed.close()
        return super().train(*args, **kwargs)  # type: ignore[misc]
