from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from weightwire._errors import LayoutError, UsageError
from weightwire._options import PublishAs, PublisherOptions, whole_number
from weightwire.megatron._names import Names, is_norm_weight
from weightwire.megatron._shards import Chunk, Shard
from weightwire.torch._boxes import Box, Cut, Part
from weightwire.torch._files import config_of
from weightwire.torch._group_publisher import GroupPublisher, ranks_for
from weightwire.torch._patterns import Rename, renamed
from weightwire.torch._serving import Cast, Offer, Serving
from weightwire.torch._structure import watch_structure

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Publisher(GroupPublisher):
    """A publisher that has declared a Megatron-Core GPT model, and has started.

    Every rank makes one at the same point, once the model is wrapped for training. `model` is what
    the optimizer was given: one module, or the list of a virtual pipeline's chunks. Call `publish`
    after the optimizer's step. It need not wait for an overlapped gather of the parameters.

    Args:
        config: The Hugging Face model's folder, config.json or config. It gives the size of the
            vocabulary without Megatron's padding, and the model type, on which a few names depend.
        vocab_size: That size, if there is no `config`. Default: the model's.
        rename: As for `weightwire.torch.Publisher`. It also gets the checkpoint key of each tensor
            that has no Hugging Face name, which is published as a whole if it gives it one.

    `serve_as`, `quantization`, `overrides`, `ignore`, `trainer_only`, `group`, the address, threads
    and errors are as for `weightwire.torch.Publisher`.
    """

    #: For each key of Megatron's checkpoints that this rank has, the names that it becomes.
    names: dict[str, list[str]]

    def __init__(
        self,
        model: torch.nn.Module | Sequence[torch.nn.Module],
        address: str | None = None,
        *,
        config: object = None,
        vocab_size: int | None = None,
        serve_as: object = None,
        quantization: object = None,
        overrides: Mapping[str, PublishAs] | None = None,
        ignore: Iterable[str] = (),
        trainer_only: Iterable[str] = (),
        rename: Rename | None = None,
        group: Any = None,
        **options: Unpack[PublisherOptions],
    ) -> None:
        ranks = ranks_for(group, options)
        self.names = {}
        self._chosen: list[tuple[Shard, Part, PublishAs]] = []
        #: What is added to the weights of those names.
        self._offsets: dict[str, int] = {}

        def select() -> Serving:
            given = model if isinstance(model, Sequence) else [model]
            if not given:
                raise UsageError("the list of model chunks is empty")
            self._chunks = [Chunk(each) for each in given]
            first = self._chunks[0].model
            settings = {} if config is None else config_of("config", config)
            size = vocab_size or settings.get("vocab_size") or first.vocab_size
            names = Names(first.config, settings, whole_number("vocab_size", size))
            serving = Serving(serve_as, overrides, quantization, ignore, trainer_only)
            for chunk in self._chunks:
                for shard in chunk.shards():
                    self._choose(shard, names, serving, rename)
            return serving

        self._constants = ranks.together(select).finish(ranks, "cannot publish the model")
        self._tensors = self._find_tensors()
        self._structures = [watch_structure(chunk.model) for chunk in self._chunks]
        super().__init__(ranks, address, options)

    def rebind(self, relocations: Iterable[tuple[object, object]] | None = None) -> None:
        """Follows the model's tensors to where they are now, as after offloading them."""
        for chunk in self._chunks:
            chunk.require_optimizer_in_view()
        super().rebind(relocations)

    def _prepare(self, call: str, stream: object) -> int:
        if any(each.has_changed() for each in self._structures):
            if self._find_tensors() != self._tensors:
                raise LayoutError(
                    "the model has changed since the publisher was made; make a new one once it "
                    "has its final form"
                )
            self._structures = [watch_structure(chunk.model) for chunk in self._chunks]
        for chunk in self._chunks:
            chunk.finish_gathering()
        return super()._prepare(call, stream)

    def _find_tensors(self) -> set[int]:
        models = [chunk.model for chunk in self._chunks]
        return {id(tensor) for model in models for tensor in model.parameters()}

    def _choose(self, shard: Shard, names: Names, serving: Serving, rename: Rename | None) -> None:
        stored, tensor = shard.stored, shard.live.current()
        parts = names.parts(stored)
        is_known = parts is not None
        key = stored.key if stored.expert is None else f"{stored.key}.{stored.expert}"
        how: dict[str, PublishAs | None] = {}
        for part in parts or [Part.all_of(key, Cut.whole(stored.shape))]:
            name = renamed(part.name, rename)
            offset = names.norm_offset if is_known and is_norm_weight(part.name) else 0
            if name not in how:
                # The sum would lose digits in the weight's own dtype.
                dtype = torch.float32 if offset else tensor.dtype
                is_linear = len(part.shape) == 2 and "embed_tokens" not in part.name
                cast: Cast = "narrow" if shard.live.is_parameter else "both"
                offer = Offer((name,), part.shape, dtype, cast, tensor.requires_grad, is_linear)
                how[name] = serving.choose(offer)
            if (served := how[name]) is None:
                continue
            if not is_known and name == key:
                serving.problems.append(
                    f"{key!r} has no Hugging Face name; give it one with `rename`, or leave it out "
                    "with `trainer_only`"
                )
            if offset:
                self._offsets[name] = offset
                if not served and tensor.dtype != torch.float32:
                    served = {"also_serve_as": tensor.dtype}
            self._chosen.append((shard, part._replace(name=name), served))
        listed = self.names.setdefault(stored.key, [])
        listed += [
            name for name, served in how.items() if served is not None and name not in listed
        ]

    def _declare_all(self) -> None:
        for shard, part, served in self._chosen:
            for box in part.boxes(shard.boxes):
                if offset := self._offsets.get(part.name):
                    box = self._shifted(shard, box, offset)
                else:
                    live = shard.live
                    self._holdings.watch(live.path, live.current, key=id(live.current()))
                self._declare_box(part.name, part.shape, box, served)
        self._declare_constants(self._constants, next(self._chunks[0].model.parameters()).device)
        self._chosen = []  # its views would keep offloaded memory alive

    def _shifted(self, shard: Shard, box: Box, offset: int) -> Box:
        """A copy of a norm's weights, with `offset` added before each publish."""
        copy = torch.empty_like(box.tensor, dtype=torch.float32)
        first = box.tensor.storage_offset() - shard.live.current().storage_offset()
        self._preparations.append(functools.partial(_add, shard.live.current, first, offset, copy))
        self._holdings.hold(shard.live.path, copy)
        return Box(copy, box.offset)


def _add(current: Any, first: int, offset: int, copy: torch.Tensor) -> None:
    copy.copy_(current()[first : first + len(copy)]).add_(offset)
