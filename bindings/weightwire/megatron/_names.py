"""Cuts Megatron's whole tensors into Hugging Face's, by the keys of its distributed checkpoints."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightwire._errors import LayoutError
from weightwire.torch._boxes import Cut, Part

_EMBEDDINGS = {"embedding.word_embeddings": "model.embed_tokens", "output_layer": "lm_head"}

#: Within a layer. Transformer Engine keeps a norm in the linear layer that follows it, and
#: `_module_and_kind` turns its key into `linear_qkv.layer_norm` and the like.
_IN_LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv.layer_norm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
}
_IN_ATTENTION = {"q_layernorm": "q_norm", "k_layernorm": "k_norm"}
_IN_LATENT_ATTENTION = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj.layer_norm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj.layer_norm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
#: Beside a multi-token prediction layer's transformer layer, as DeepSeek-V3 and GLM name them.
_IN_MTP = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "final_layernorm": "shared_head.norm",
}

#: Model types whose checkpoints hold each norm's weight minus one.
_ZERO_CENTRED = ("gemma", "qwen3_next", "qwen3_5")
#: Model types whose rotary embedding pairs neighbouring elements of a head, and not its halves.
_INTERLEAVING = ("glm", "glm4", "cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "helium")


class Stored(NamedTuple):
    """A tensor as Megatron's distributed checkpoint has it."""

    key: str
    expert: int | None
    shape: tuple[int, ...]


class Names:
    """`megatron` is a TransformerConfig, and `hugging_face` the contents of a config.json."""

    def __init__(self, megatron: Any, hugging_face: Mapping[str, Any], vocab_size: int) -> None:
        self._config, self._vocab_size = megatron, vocab_size
        model_type = hugging_face.get("model_type")
        self._is_mixtral = model_type in ("mixtral", "phimoe", "minimax_m2")
        is_centred = megatron.layernorm_zero_centered_gamma
        if is_centred and model_type is None:
            raise LayoutError("models differ in how they store zero-centred norms; give `config`")
        #: What is to be added to the weight of each norm.
        self.norm_offset = int(is_centred) - int(str(model_type).startswith(_ZERO_CENTRED))
        is_latent = megatron.multi_latent_attention  # Megatron's always interleaves
        theirs = hugging_face.get("rope_interleave", is_latent or model_type in _INTERLEAVING)
        if bool(theirs) != bool(is_latent or megatron.rotary_interleaved):
            raise LayoutError(
                f"the rotary embedding of {model_type or 'most engines'} is "
                f"{'' if theirs else 'not '}interleaved, unlike this model's; mend "
                "rotary_interleaved, or give a `config` with the right rope_interleave"
            )
        for option in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
            if getattr(megatron, option, None):
                raise LayoutError(f"gated MLPs with {option} are not supported; leave it unset")

    def parts(self, stored: Stored) -> list[Part] | None:
        """None if Hugging Face's models have no name for it."""
        module, kind = _module_and_kind(stored.key)
        if module in _EMBEDDINGS:
            if stored.shape[0] < self._vocab_size:
                raise LayoutError(
                    f"{stored.key!r} has {stored.shape[0]} rows, and the vocabulary is to have "
                    f"{self._vocab_size}; give the `config` of this model"
                )
            return [_rows(f"{_EMBEDDINGS[module]}.{kind}", stored, self._vocab_size)]
        if module == "decoder.final_layernorm":
            return [_rows(f"model.norm.{kind}", stored)]
        match = re.fullmatch(r"(decoder|mtp)\.layers\.(\d+)\.(.+)", module)
        if match is None:
            return None
        block, number, inner = match[1], int(match[2]), match[3]
        if block == "mtp":
            number += self._config.num_layers
            if inner in _IN_MTP:
                return [_rows(f"model.layers.{number}.{_IN_MTP[inner]}.{kind}", stored)]
            inner = inner.removeprefix("transformer_layer.")
        parts = self._in_layer(inner, kind, stored)
        return parts and [
            each._replace(name=f"model.layers.{number}.{each.name}") for each in parts
        ]

    def _in_layer(self, module: str, kind: str, stored: Stored) -> list[Part] | None:
        attention = _IN_LATENT_ATTENTION if self._config.multi_latent_attention else _IN_ATTENTION
        moe = "block_sparse_moe" if self._is_mixtral else "mlp"
        if module in _IN_LAYER:
            return [_rows(f"{_IN_LAYER[module]}.{kind}", stored)]
        if name := attention.get(module.removeprefix("self_attention.")):
            return [_rows(f"self_attn.{name}.{kind}", stored)]
        if module == "self_attention.linear_qkv":
            return list(self._split_qkv(kind, stored))
        if module == "mlp.router" and kind in ("weight", "bias", "expert_bias"):
            kind = "e_score_correction_bias" if kind == "expert_bias" else kind
            return [_rows(f"{moe}.gate.{kind}", stored)]
        if (module, kind) == ("mlp.shared_experts", "gate_weight"):
            return [_rows(f"{moe}.shared_expert_gate.weight", stored)]

        owner, _, linear = module.rpartition(".")
        # Qwen's models gate their one shared expert, and name it in the singular.
        shared = "shared_expert" if self._config.moe_shared_expert_gate else "shared_experts"
        prefix = {
            "mlp": "mlp",
            "mlp.shared_experts": f"{moe}.{shared}",
            "mlp.experts.experts": f"{moe}.experts.{stored.expert}",
        }.get(owner)
        if prefix is None or linear not in ("linear_fc1", "linear_fc2"):
            return None
        numbered = self._is_mixtral and stored.expert is not None
        roles = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (f"{prefix}.{role}.{kind}" for role in roles)
        if linear == "linear_fc2" or not self._config.gated_linear_unit:
            return [_rows(down if linear == "linear_fc2" else up, stored)]
        half = stored.shape[0] // 2
        return [_rows(gate, stored, half), _rows(up, stored, half, first=half)]

    def _split_qkv(self, kind: str, stored: Stored) -> Iterator[Part]:
        """For each group, Megatron has its queries, their gates if any, its key and its value."""
        config = self._config
        groups, size = config.num_query_groups, config.kv_channels
        heads, is_gated = config.num_attention_heads // groups, config.attention_output_gate
        queries = heads * size * (2 if is_gated else 1)
        for group in range(groups):
            first = group * (queries + 2 * size)
            # Where each run of queries starts here and in Hugging Face's, and its rows. That has
            # each head's gate right after the head.
            runs = [(0, 0, queries)]
            if is_gated:
                runs = [
                    ((gate * heads + head) * size, (2 * head + gate) * size, size)
                    for head in range(heads)
                    for gate in (0, 1)
                ]
            for here, there, count in runs:
                at, total = group * queries + there, groups * queries
                yield _rows(f"self_attn.q_proj.{kind}", stored, count, first + here, at, total)
            for name, here in (("k_proj", queries), ("v_proj", queries + size)):
                at, total = group * size, groups * size
                yield _rows(f"self_attn.{name}.{kind}", stored, size, first + here, at, total)


def is_norm_weight(name: str) -> bool:
    return name.endswith("norm.weight")


def _module_and_kind(key: str) -> tuple[str, str]:
    module, _, kind = key.replace(".layer_norm_", ".layer_norm.").rpartition(".")
    return module, kind


def _rows(
    name: str,
    stored: Stored,
    count: int | None = None,
    first: int = 0,
    at: int = 0,
    total: int | None = None,
) -> Part:
    """`count` of Megatron's rows from `first` on, as the rows from `at` on of `total`."""
    count = stored.shape[0] if count is None else count
    rest, zeros = stored.shape[1:], (0,) * (len(stored.shape) - 1)
    cut = Cut((count, *rest), (first, *zeros), tuple(range(len(stored.shape))))
    return Part(name, (total or count, *rest), (at, *zeros), cut)
