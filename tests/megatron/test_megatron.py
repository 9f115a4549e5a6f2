"""Real Megatron-Core on four ranks. The oracle is its own logits, against transformers'."""

import ast
import dataclasses
import inspect
import types

import pytest
import torch
import torch.distributed as dist
import transformers
from common import LONG, refused
from forked_ranks import leader, of_all_ranks, on_ranks
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.moe.experts import TEGroupedMLP
from models import assert_same, poisoned
from safetensors.torch import load_file
from training import SEQUENCE, Layout, Training

import weightwire as ww
import weightwire.torch
from weightwire.megatron import Publisher
from weightwire.megatron._names import Names, Stored
from weightwire.torch._boxes import Box

pytestmark = pytest.mark.filterwarnings("ignore")

# Megatron pads 150 tokens to 192, so that of four shards, one is cut short and one is all but lost.
SIZES = {
    "vocab_size": 150,
    "hidden_size": 48,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 24}
LATENT = {"kv_lora_rank": 16, "v_head_dim": 12}

#: For each: changes to Hugging Face's config, and to Megatron's.
ARCHITECTURES = {
    "llama": ({"tie_word_embeddings": True}, {}),
    "qwen2": ({}, {"add_qkv_bias": True}),
    "qwen3_moe": (
        EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [1]},
        MOE | {"qk_layernorm": True, "moe_layer_freq": [1, 0, 1, 1]},
    ),
    "qwen2_moe": (
        EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "shared_expert_intermediate_size": 40},
        MOE
        | {"add_qkv_bias": True, "moe_shared_expert_gate": True}
        | {"moe_shared_expert_intermediate_size": 40},
    ),
    "mixtral": (
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        MOE | {"moe_ffn_hidden_size": 160},
    ),
    "deepseek_v3": (
        EXPERTS
        | LATENT
        | {"q_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
        | {"first_k_dense_replace": 1, "num_key_value_heads": 8},
        MOE
        | LATENT
        | {"q_lora_rank": 24, "qk_head_dim": 12, "qk_pos_emb_head_dim": 8, "rope_type": "rope"}
        | {"multi_latent_attention": True, "qk_layernorm": True, "moe_layer_freq": [0, 1, 1, 1]}
        | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        | {"moe_router_bias_update_rate": 0.05, "moe_shared_expert_intermediate_size": 24},
    ),
}


def make(kind, layout, **more):
    theirs, ours = ARCHITECTURES[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES | theirs)
    return config, Training(config, layout, 0.02, **ours | more)


def tokens(seed):
    return torch.randint(150, (4, SEQUENCE + 1), generator=torch.manual_seed(seed))


def step(training, number):
    training.step(tokens(10 * number + parallel_state.get_data_parallel_rank()))


def fetched(publisher, folder):
    address = leader(publisher)
    if dist.get_rank() == 0:
        ww.save_checkpoint(address, folder)
    dist.barrier()
    return load_file(folder / "model.safetensors")


def follow_three_steps(kind, layout):
    config, training = make(kind, layout)
    engine = poisoned(transformers.AutoModelForCausalLM.from_config(config).eval())
    with (
        Publisher(training.chunks, config=config) as publisher,
        weightwire.torch.Subscriber(engine, leader(publisher)) as subscriber,
    ):
        for number in (1, 2, 3):
            step(training, number)
            publisher.publish(number)
            subscriber.sync(LONG, at_least=number)
            if (expected := training.logits(tokens(0))) is not None:
                found = engine(tokens(0)[:, :-1]).logits
                torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
            dist.barrier()
        # Each element has one baseline, whatever the number of its copies.
        size = sum(tensor.nbytes for tensor in engine.parameters())
        assert sum(of_all_ranks(publisher.stats().baseline_bytes)) < 1.25 * size


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", Layout(tensor=2, pipeline=2)),
        ("llama", Layout(pipeline=2, virtual_pipeline=2)),
        ("llama", Layout(tensor=2, distributed_optimizer=False)),
        ("qwen2", Layout(tensor=4)),  # more ranks than key-value heads
        ("qwen2", Layout()),
        ("qwen3_moe", Layout(pipeline=2, virtual_pipeline=2, expert=2)),
        ("qwen3_moe", Layout(tensor=2, pipeline=2, expert=2)),
        ("qwen3_moe", Layout(expert=2, distributed_optimizer=False)),
        ("qwen2_moe", Layout(tensor=2, expert=2, expert_tensor=2)),
        ("mixtral", Layout(expert=4)),
        ("deepseek_v3", Layout(tensor=2, expert=2)),
        ("deepseek_v3", Layout(pipeline=2, expert=2)),
    ],
    ids=lambda each: each
    if isinstance(each, str)
    else "-".join(map(str, dataclasses.astuple(each))),
)
def test_an_engine_has_the_trainers_logits_after_each_step(kind, layout):
    on_ranks(4, follow_three_steps, kind, layout)


def publish_before_the_gather(folder):
    config, training = make("qwen2", Layout(), bf16=True, params_dtype=torch.bfloat16)
    [chunk] = training.chunks
    head = chunk.module.module.output_layer.weight
    with Publisher(chunk, config=config) as publisher:
        step(training, 1)
        publisher.publish(1).wait(timeout=LONG)
        published = fetched(publisher, folder)
        stale = not torch.equal(published["lm_head.weight"], head[:150])
        assert any(of_all_ranks(stale)), "the parameters have been gathered, so this shows nothing"
        chunk.start_param_sync(force_sync=True)
        assert torch.equal(published["lm_head.weight"], head[:150])
    refused(ww.LayoutError, lambda: Publisher(chunk.module, config=config), "stale", "that wrapper")


def test_a_step_is_published_whole_before_the_overlapped_gather(tmp_path):
    on_ranks(4, publish_before_the_gather, tmp_path)


def publish_mtp_layers(folder):
    config, training = make("deepseek_v3", Layout(pipeline=2, expert=2), mtp_num_layers=1)
    with Publisher(training.chunks, config=config) as publisher:
        publisher.publish(0).wait(timeout=LONG)
        published = fetched(publisher, folder)

    def within(number):
        prefix = f"model.layers.{number}."
        return {n.removeprefix(prefix): t for n, t in published.items() if n.startswith(prefix)}

    own = {"enorm.weight", "hnorm.weight", "eh_proj.weight", "shared_head.norm.weight"}
    assert within(4).keys() == within(3).keys() | own
    if parallel_state.is_pipeline_last_stage():
        layer = training.chunks[0].module.mtp.layers[0]
        inner, expert = layer.mtp_model_layer, 2 * parallel_state.get_expert_model_parallel_rank()
        up = inner.mlp.experts.local_experts[0].linear_fc1.weight[24:]
        expected = {
            "eh_proj.weight": layer.eh_proj.weight,
            "self_attn.kv_b_proj.weight": inner.self_attention.linear_kv_up_proj.weight,
            f"mlp.experts.{expert}.up_proj.weight": up,
        }
        assert_same({name: within(4)[name] for name in expected}, expected)


def test_mtp_layers_follow_the_last_layer(tmp_path):
    on_ranks(4, publish_mtp_layers, tmp_path)


def publish_in_other_dtypes(folder):
    config, training = make("qwen3_moe", Layout(tensor=2, expert=2))
    found = {}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name, options in (("plain", {}), ("fp8", {"serve_as": "bfloat16", "quantization": fp8})):
        with Publisher(training.chunks, config=config, **options) as publisher:
            publisher.publish(0).wait(timeout=LONG)
            found[name] = fetched(publisher, folder / name)
    for name, plain in found["plain"].items():
        served = found["fp8"][name]
        if not name.endswith("_proj.weight"):
            dtype = torch.float32 if name.endswith("gate.weight") else torch.bfloat16
            assert_same({name: served}, {name: plain}, dtype)
            continue
        scales = found["fp8"][f"{name}_scale_inv"]
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        expected = plain / scales[: plain.shape[0], : plain.shape[1]]
        assert_same({name: served}, {name: expected}, torch.float8_e4m3fn)
        assert scales[0, 0] == plain[:128, :128].abs().max() / 448


def test_casts_and_fp8_keep_the_router_in_float32(tmp_path):
    on_ranks(4, publish_in_other_dtypes, tmp_path)


def refuse_what_would_be_lost(folder):
    config, training = make("llama", Layout(tensor=2, distributed_optimizer=False))
    model = training.chunks[0].module
    with Publisher(training.chunks, config=config) as publisher:
        model.decoder.value_head = torch.nn.Linear(48, 1, bias=False)
        torch.nn.init.ones_(model.decoder.value_head.weight)
        refused(ww.LayoutError, lambda: publisher.publish(0), "has changed")
    refused(ww.LayoutError, lambda: Publisher(training.chunks), "value_head", "`rename`")
    Publisher(training.chunks, trainer_only="*value_head*").close()
    with Publisher(training.chunks, rename={"decoder.value_head": "score"}) as publisher:
        publisher.publish(0).wait(timeout=LONG)
        assert fetched(publisher, folder)["score.weight"].tolist() == [[1] * 48]
    refused(ww.LayoutError, lambda: Publisher(training.chunks, vocab_size=999), "192 rows")
    refused(ww.UsageError, lambda: Publisher(torch.nn.Linear(1, 1)), "no Megatron-Core")

    # Only Transformer Engine's norms run this way, but the weights are stored alike.
    del model.decoder.value_head
    model.config.layernorm_zero_centered_gamma = True
    refused(ww.LayoutError, lambda: Publisher(training.chunks), "zero-centred", "`config`")
    for model_type, expected in (("llama", 1.25), ("qwen3_next", 0.25)):
        with Publisher(training.chunks, config={"model_type": model_type}) as publisher:
            model.decoder.final_layernorm.weight.data.fill_(0.25)
            publisher.publish(0).wait(timeout=LONG)
            assert fetched(publisher, folder)["model.norm.weight"].tolist() == [expected] * 48


def test_nothing_that_trains_is_left_out_or_misread(tmp_path):
    on_ranks(4, refuse_what_would_be_lost, tmp_path)


def publish_a_bfloat16_model_with_router_biases(folder):
    config, training = make("deepseek_v3", Layout(expert=2), bf16=True, params_dtype=torch.bfloat16)
    router = training.chunks[0].module.module.decoder.layers[1].mlp.router
    with Publisher(training.chunks, config=config) as publisher:
        step(training, 1)
        publisher.publish(1).wait(timeout=LONG)
        bias = fetched(publisher, folder)["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.dtype == torch.float32 and bias.any() and torch.equal(bias, router.expert_bias)
    config.rope_interleave = False
    refused(ww.LayoutError, lambda: Publisher(training.chunks, config=config), "not interleaved")


def test_router_biases_stay_float32_and_rotary_embeddings_must_agree(tmp_path):
    on_ranks(4, publish_a_bfloat16_model_with_router_biases, tmp_path)


def megatrons_grouped_state_dict():
    """Its class exists only beside Transformer Engine, so the method is taken from the source."""
    tree = ast.parse(inspect.getsource(transformer_engine))
    [method] = [
        n for n in ast.walk(tree) if getattr(n, "name", "") == "_sharded_state_dict_grouped"
    ]
    scope = dict(vars(transformer_engine))
    exec(ast.unparse(method), scope)
    return scope[method.name]


class GroupedLinear(torch.nn.Module):
    """Has the parameters of Transformer Engine's, and Megatron's own code to describe them."""

    num_virtual_experts, use_bias = 0, False

    def __init__(self, weights, axis, groups):
        super().__init__()
        self.num_gemms, self._axis = len(weights), axis
        self._pg_collection, self._tp_group = groups, groups.expt_tp
        for number, weight in enumerate(weights):
            self.register_parameter(f"weight{number}", weight)

    def get_extra_state(self):
        return None

    def _split_extra_state(self, state):
        return [state] * self.num_gemms

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        axes = {f"{number}.weight": self._axis for number in range(self.num_gemms)}
        return megatrons_grouped_state_dict()(self, axes, prefix, sharded_offsets, metadata)


def publish_grouped_experts(folder):
    config, training = make("mixtral", Layout(tensor=2, expert=2, expert_tensor=2))
    model = training.chunks[0].module
    found = []
    for name in ("sequential", "grouped"):
        with Publisher(training.chunks, config=config) as publisher:
            publisher.publish(0).wait(timeout=LONG)
            found.append(fetched(publisher, folder / name))
        for layer in model.decoder.layers if name == "sequential" else ():
            old, new = layer.mlp.experts, TEGroupedMLP.__new__(TEGroupedMLP)
            torch.nn.Module.__init__(new)
            for key in ("config", "ep_group", "tp_group", "num_local_experts"):
                setattr(new, key, getattr(old, key))
            for axis, key in enumerate(("linear_fc1", "linear_fc2")):
                weights = [getattr(expert, key).weight for expert in old.local_experts]
                setattr(new, key, GroupedLinear(weights, axis, model.pg_collection))
            layer.mlp.experts = new
    assert_same(*found)


def test_grouped_experts_are_published_as_sequential_ones_are(tmp_path):
    on_ranks(4, publish_grouped_experts, tmp_path)


def test_gated_attention_has_each_gate_beside_its_head():
    config = types.SimpleNamespace(
        layernorm_zero_centered_gamma=False,
        rotary_interleaved=False,
        multi_latent_attention=False,
        attention_output_gate=True,
        num_query_groups=2,
        num_attention_heads=4,
        kv_channels=1,
    )
    # Rows are numbered 10 x role + head: queries 1, gates 2, keys 3 and values 4.
    rows = torch.tensor([10, 11, 20, 21, 30, 40, 12, 13, 22, 23, 31, 41])
    stored = Stored("decoder.layers.0.self_attention.linear_qkv.bias", None, (12,))
    found = {}
    for part in Names(config, {}, 1).parts(stored):
        [(values, (at,))] = part.boxes([Box(rows, (0,))])
        found.setdefault(part.name.split(".")[-2], [0] * part.shape[0])[at] = int(values)
    queries = [10, 20, 11, 21, 12, 22, 13, 23]
    assert found == {"q_proj": queries, "k_proj": [30, 31], "v_proj": [40, 41]}
