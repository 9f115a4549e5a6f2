"""Where one rank's model keeps each published tensor, according to its own weight loader."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.quantization.kv_cache import KVCacheScaleParameter
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed

from weightwire import LayoutError, PublishedTensor
from weightwire._errors import refuse_layout
from weightwire._names import sum_up
from weightwire.torch._fillers import needs_rounding
from weightwire.torch._patterns import Patterns
from weightwire.torch._tracing import Piece, Recorder, storage_of

MISMATCH = "vLLM's model does not match the trainer's"


@dataclass(eq=False)
class Weight:
    """One of the model's parameters or buffers."""

    path: str
    layer: torch.nn.Module
    attribute: str
    #: As the loader sees it, before a kernel has rearranged it.
    as_loaded: torch.Tensor

    def live(self) -> Any:
        return getattr(self.layer, self.attribute, None)


class Layout:
    """Making one writes nothing."""

    def __init__(self, worker: Any, published: list[PublishedTensor], ignored: Patterns) -> None:
        self.model = worker.get_model()
        self._config = worker.vllm_config
        self.published = {each.name: each for each in published if not ignored.matching(each.name)}
        #: What the loader is given.
        self.loaded = dict(self.published)
        weights, recorder = self._trace()
        #: The weights that the trainer fills, and those that `ignore` leaves as they are.
        self.followed = [w for w in weights if recorder.origins.get(storage_of(w.as_loaded))]
        self.refuse_repacked([weight.path for weight in self.followed if _is_repacked(weight)])
        self.left_alone = self._require_filled(weights, recorder, ignored)

        # The loader rounds these, and an install cannot.
        recorder.computed |= {
            piece.name
            for piece in recorder.pieces
            if needs_rounding(self.published[piece.name], piece.place.dtype)
        }
        #: For each further name of a tied weight that is computed, the first, which has the buffer.
        self.first_names = self._tie_computed(recorder)
        recorder.computed.update(self.first_names)
        #: What the loader computes from, rather than copies. It runs again on these at an update.
        self.buffers = {
            name: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device=worker.device)
            for name, each in self.published.items()
            if name in recorder.computed and name not in self.first_names
        }
        by_storage = {storage_of(weight.as_loaded): weight for weight in self.followed}
        self.pieces = [
            self._in_live_memory(piece, by_storage[storage_of(piece.place)])
            for piece in recorder.pieces
        ]
        self.pieces += [Piece(name, (0,) * each.ndim, each) for name, each in self.buffers.items()]
        #: Other names for some of `pieces`. The trainer must have tied them too.
        self.aliases = self._tied_pieces(weights, recorder)

    def clear(self) -> None:
        """Zeroes the followed weights, since nothing else writes their padding."""
        for weight in self.followed:
            weight.live().data.zero_()

    @torch.no_grad()
    def derive(self) -> None:
        """Makes, in place, what vLLM makes from the weights after a load."""
        if self.buffers:
            # A loader may change what it is given.
            self.model.load_weights((name, each.clone()) for name, each in self.buffers.items())
        with weights_already_processed():
            finalize_model_weights(self.model)

    def refuse_repacked(self, paths: list[str]) -> None:
        if self._config.model_config.quantization:
            remedy = (
                "serve unquantised weights, with no --quantization, or a checkpoint with FP8 "
                "blocks and --linear-backend triton --moe-backend triton"
            )
        elif any("experts" in path for path in paths):
            remedy = "pass --moe-backend triton"
        else:
            remedy = "try --model-impl transformers; vLLM's CPU build repacks with any setting"
        refuse_layout(
            f"a kernel has repacked or requantised weights, which would go stale; {remedy}",
            [repr(path) for path in paths],
        )

    def _trace(self) -> tuple[list[Weight], Recorder]:
        last = ""

        def placeholders(recorder: Recorder) -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal last
            for last, each in self.loaded.items():
                yield last, recorder.placeholder(last, each.shape, getattr(torch, each.dtype))

        try:
            with put_back_afterwards(self.model), torch.no_grad():
                weights = _as_loaded(self.model)
                with Recorder(weight.as_loaded for weight in weights) as recorder:
                    self.model.load_weights(placeholders(recorder))
                return weights, recorder
        except Exception as error:
            if last not in self.loaded:
                raise
            tensor = self.loaded.pop(last)
            # Some loaders refuse the second name of a tied weight, which checkpoints leave out.
            paths = dict(self.model.named_parameters(remove_duplicate=False))
            if sum(each is paths.get(last) for each in paths.values()) > 1:
                return self._trace()
            failure = (
                f"{MISMATCH}: its loader fails at {last!r}, {tensor.dtype} {list(tensor.shape)}, "
                f"with {error!r:.300}; serve the trainer's model, or `ignore` that tensor"
            )
            raise LayoutError("\n  ".join([failure, *self._sum_up_names()])) from error

    def _sum_up_names(self) -> list[str]:
        """vLLM's names are the checkpoint's, but for the weights that it fuses."""
        own = dict(self.model.named_parameters())
        return sum_up(
            [name for name in own if name not in self.published],
            [name for name in self.published if name not in own],
        )

    def _require_filled(
        self, weights: list[Weight], recorder: Recorder, ignored: Patterns
    ) -> list[Weight]:
        problems, left_alone = [], []
        for weight in self.followed:
            filled = sum(recorder.written[storage_of(weight.as_loaded)].values())
            size = getattr(weight.as_loaded, "weight_loader_numel", weight.as_loaded.numel())
            if filled < size:
                problems.append(f"only {filled} of the {size} elements of {weight.path!r} are sent")
        taken = {storage_of(weight.live()) for weight in self.followed}
        layers = {weight.layer for weight in self.followed}
        random = self._config.load_config.load_format == "dummy"
        scales_matter = random and self._config.cache_config.cache_dtype.startswith("fp8")
        for weight in weights:
            live = weight.live()
            if (
                not isinstance(weight.as_loaded, torch.nn.Parameter)
                or not isinstance(live, torch.nn.Parameter)
                or (isinstance(live, KVCacheScaleParameter) and not scales_matter)
                or live.numel() == 0
                or storage_of(live) in taken
            ):
                continue
            if not ignored.matching(weight.path):
                problems.append(f"nothing that is published fills {weight.path!r}")
            elif weight.layer in layers:
                problems.append(f"{weight.path!r} is ignored, and the rest of its layer is not")
            elif random:
                problems.append(f"{weight.path!r} is ignored, and random; drop --load-format dummy")
            left_alone.append(weight)
        if problems:
            refuse_layout(f"{MISMATCH}; see the option `ignore`", self._sum_up_names() + problems)
        return left_alone

    def _in_live_memory(self, piece: Piece, weight: Weight) -> Piece:
        """This takes it that the bytes have kept their order, which the rehearsal checks."""
        live, place = weight.live().data, piece.place
        start = live.storage_offset() + place.storage_offset() - weight.as_loaded.storage_offset()
        view = live.as_strided(place.shape, place.stride(), start)
        served = getattr(torch, self.published[piece.name].dtype)
        if served.itemsize == view.itemsize == 1:
            view = view.view(served)  # vLLM keeps some 8-bit types as plain bytes
        return Piece(piece.name, piece.offset, view)

    def _tie_computed(self, recorder: Recorder) -> dict[str, str]:
        """A tied weight gets one buffer, so that the trainer must have tied its names too."""
        first: dict[int, set[str]] = {}
        found: dict[str, str] = {}
        for weight in self.followed:
            own = recorder.origins[storage_of(weight.as_loaded)]
            earlier = first.setdefault(weight.live().data_ptr(), own)
            if (own | earlier) & recorder.computed:
                found |= dict.fromkeys(own - earlier, min(earlier))
        return found

    def _tied_pieces(self, weights: list[Weight], recorder: Recorder) -> list[Piece]:
        """Loaders skip the second name of a tied weight."""
        by_storage = defaultdict(list)
        for piece in self.pieces:
            by_storage[storage_of(piece.place)].append(piece)
        for weight in self.followed:
            for name in recorder.origins[storage_of(weight.as_loaded)] & self.buffers.keys():
                by_storage[storage_of(weight.live())] = by_storage[storage_of(self.buffers[name])]
        unused = self.published.keys() - {piece.name for piece in self.pieces}
        aliases = {}
        for weight in weights:
            parts = weight.path.replace(".base_layer.", ".").split(".")
            names = unused & {".".join(parts[start:]) for start in range(len(parts))}
            for name in names if weight.live() is not None else ():
                aliases[name] = [
                    Piece(name, piece.offset, piece.place)
                    for piece in by_storage[storage_of(weight.live())]
                    if self.published[piece.name].shape == self.published[name].shape
                ]
        return [piece for pieces in aliases.values() for piece in pieces]


def _is_repacked(weight: Weight) -> bool:
    live, loaded = weight.live(), weight.as_loaded
    return live is None or (live.dtype, live.numel()) != (loaded.dtype, loaded.numel())


@contextlib.contextmanager
def put_back_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Whatever happens, layers end with the tensors and kernels that they have now.

    A reload builds new kernels, around tensors that it then copies into the live ones.
    """
    tables: list[Any] = []
    for layer in model.modules():
        tables += [vars(layer), layer._parameters, layer._buffers]
        tables += [layer._non_persistent_buffers_set]
        tables += [getattr(getattr(layer, "quant_method", None), "__dict__", {})]
    saved = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        for layer in model.modules():
            layerwise.get_layerwise_info(layer).reset()


def _as_loaded(model: torch.nn.Module) -> list[Weight]:
    """Gives the model the tensors that it was built with, on the meta device."""
    for layer in model.modules():
        restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
    for parameter in model.parameters():
        if hasattr(parameter, "weight_loader"):  # a reload leaves a wrapper that ignores loads
            parameter.weight_loader = layerwise._get_original_loader(parameter)
    return [
        Weight(f"{prefix}.{attribute}".lstrip("."), layer, attribute, tensor)
        for prefix, layer in model.named_modules(remove_duplicate=False)
        for attribute, tensor in (layer._parameters | layer._buffers).items()
        if tensor is not None
    ]
