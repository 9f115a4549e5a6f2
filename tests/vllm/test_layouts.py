"""Which models can follow, and what the others are told."""

import models
import pytest
import torch
import transformers
import vllm
from common import refused
from engines import Engine
from safetensors.torch import save_file
from trainers import SIZES, llama, qwen_moe
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention

import weightwire as ww
import weightwire.torch

pytestmark = pytest.mark.usefixtures("in_process")

WIDE = {"vocab_size": 1030, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "transposed": lambda: transformers.GPT2Config(**WIDE, activation_function="gelu"),
    "heads interleaved": lambda: transformers.BloomConfig(**WIDE),
    "biases": lambda: transformers.Qwen2Config(**SIZES | WIDE),
    "fused in the checkpoint": lambda: transformers.Phi3Config(**SIZES | WIDE, pad_token_id=0),
    "other names for experts": lambda: transformers.MixtralConfig(**SIZES),
    "computed by the loader": lambda: transformers.Mamba2Config(
        **WIDE, num_heads=4, head_dim=32, n_groups=1
    ),
    "latent attention": lambda: transformers.DeepseekV3Config(
        **WIDE,
        num_key_value_heads=2,
        intermediate_size=96,
        moe_intermediate_size=32,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=32,
        topk_method="noaux_tc",
    ),
}


def update(engine, trainer):
    trainer.train()
    engine.llm.update_weights({"update_info": {"step": trainer.step}})
    engine.assert_holds(trainer)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(trainer_of, follow, kind):
    trainer = trainer_of(models.make(ARCHITECTURES[kind](), 0))
    engine = follow(trainer)
    engine.assert_holds(trainer)
    update(engine, trainer)


@pytest.mark.parametrize("arguments", [{"load_format": "dummy"}, {"enable_lora": True}])
def test_ways_to_build_the_model(trainer_of, follow, arguments):
    trainer = trainer_of(llama(tie_word_embeddings=True), serve_as="bfloat16")
    update(follow(trainer, dtype="bfloat16", **arguments), trainer)


def test_fp8_blocks(trainer_of, follow, tmp_path, monkeypatch):
    """With the Triton kernels' layouts. Nothing runs them here."""
    monkeypatch.setattr(
        linear,
        "choose_scaled_mm_linear_kernel",
        lambda *_, **__: linear.TritonFp8BlockScaledMMKernel,
    )
    monkeypatch.setattr(
        linear.TritonFp8BlockScaledMMKernel, "is_supported", lambda *_: (True, None)
    )
    monkeypatch.setattr(
        fp8, "select_fp8_moe_backend", lambda *_, **__: (Fp8MoeBackend.TRITON, TritonExperts)
    )
    model = qwen_moe(hidden_size=128, moe_intermediate_size=128, head_dim=64)
    blocks = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{i}.mlp.gate" for i in range(2)],
    }
    trainer = trainer_of(model, serve_as="bfloat16", quantization=blocks)
    model.config.quantization_config = blocks
    trainer.checkpoint = str(tmp_path / "first")
    ww.save_checkpoint(trainer.address, trainer.checkpoint)
    model.config.save_pretrained(trainer.checkpoint)
    engine = follow(trainer, dtype="bfloat16")
    trainer.train()
    engine.llm.update_weights({"update_info": {"step": trainer.step}})
    ww.save_checkpoint(trainer.address, tmp_path / "fp8")
    assert engine.ask("differences_from", str(tmp_path / "fp8")) == [[]]

    def kernel_reads_the_live_scales(model):
        layer = model.model.layers[0].mlp.experts.routed_experts
        read = layer.quant_method.moe_kernel.fused_experts.w1_scale
        return read.data_ptr() == layer.w13_weight_scale_inv.data_ptr()

    assert engine.llm.apply_model(kernel_reads_the_live_scales) == [True]


def test_a_derived_weight_is_refreshed(trainer_of, follow, monkeypatch):
    def derive(layer):
        doubled = 2 * layer.o_proj.weight.data
        if not hasattr(layer, "doubled"):
            layer.doubled = torch.nn.Parameter(doubled)
        layer.doubled.data.copy_(doubled)

    monkeypatch.setattr(Qwen3MoeAttention, "process_weights_after_loading", derive, raising=False)
    trainer = trainer_of(qwen_moe())
    engine = follow(trainer)
    update(engine, trainer)
    [doubled] = engine.llm.apply_model(lambda model: model.model.layers[1].self_attn.doubled)
    assert torch.equal(doubled, 2 * trainer.model.model.layers[1].self_attn.o_proj.weight)


def test_a_weight_that_each_refresh_would_change_is_refused(trainer_of, follow, monkeypatch):
    def scale(layer):
        layer.o_proj.weight.data.mul_(2)

    monkeypatch.setattr(Qwen3MoeAttention, "process_weights_after_loading", scale, raising=False)
    refused(ww.LayoutError, lambda: follow(trainer_of(qwen_moe())), "repacked", "o_proj")


@pytest.mark.parametrize("repack", [lambda w: w.roll(64, 1), lambda w: w.half()])
def test_repacked_experts_are_refused(trainer_of, follow, monkeypatch, repack):
    """The first swaps gate and up, as FlashInfer's kernels need."""

    def convert(backend, w13_weight, w2_weight, **_):
        return repack(w13_weight), w2_weight

    monkeypatch.setattr(experts, "convert_to_unquantized_kernel_format", convert)
    trainer = trainer_of(qwen_moe())
    refused(ww.LayoutError, lambda: follow(trainer), "w13_weight", "--moe-backend triton")


@pytest.mark.parametrize(
    ("published", "served", "part"),
    [
        ({"num_hidden_layers": 3}, {}, "model.layers.2."),
        ({"num_hidden_layers": 1}, {}, "nothing that is published fills 'model.layers.1."),
        ({"vocab_size": 1000}, {}, "[1000, 64]"),
        ({"intermediate_size": 128}, {}, "a place for only"),
        ({}, {"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_another_model_is_refused(trainer_of, follow, published, served, part):
    trainer = trainer_of(llama(**published))
    llama(**served).save_pretrained(trainer.checkpoint)
    refused(ww.LayoutError, lambda: follow(trainer), part)


def test_a_wider_dtype_is_rounded_by_the_loader(trainer_of, follow):
    trainer = trainer_of(qwen_moe())
    update(follow(trainer, dtype="bfloat16"), trainer)


def test_a_tied_engine_that_rounds_still_needs_a_tied_trainer(trainer_of, follow):
    trainer = trainer_of(llama())
    llama(tie_word_embeddings=True).save_pretrained(trainer.checkpoint)
    refused(ww.LayoutError, lambda: follow(trainer, dtype="bfloat16"), "lm_head.weight", "untie")


def test_what_a_model_keeps_in_float32_is_loaded_as_from_its_save(trainer_of, follow):
    trainer = trainer_of(models.make(ARCHITECTURES["latent attention"](), 0), serve_as="bfloat16")
    update(follow(trainer, dtype="bfloat16"), trainer)


def test_experts_that_are_transposed_in_the_released_checkpoint(own, tmp_path):
    text = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [4, 6, 6],
    }
    text["norm_topk_prob"] = True
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"intermediate_size": 64, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)

    def save_as_released(model, folder):
        model.save_pretrained(folder)
        tensors = {n: t.mT if ".experts." in n else t for n, t in model.state_dict().items()}
        save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
        return str(folder)

    first = save_as_released(
        transformers.Qwen3VLMoeForConditionalGeneration(config), tmp_path / "0"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(first)
    models.nudge(model, 1)
    publisher = own(weightwire.torch.Publisher(model))
    publisher.publish(0)
    options = {"address": publisher.address, "ignore": "*visual.*"}
    engine = own(Engine(first, options, language_model_only=True))
    assert engine.ask("differences_from", save_as_released(model, tmp_path / "1")) == [[]]


def test_ignored_tensors(trainer_of, follow):
    model = llama()
    model.value_head = torch.nn.Linear(64, 1)
    model.model.norm.weight.requires_grad_(False).normal_()
    trainer = trainer_of(model, ignore=["model.norm.weight"])
    plain = llama()
    plain.model.norm = model.model.norm
    plain.save_pretrained(trainer.checkpoint)
    engine = follow(trainer, {"ignore": ["value_head.*", "model.norm.weight"]})
    refused(ww.UsageError, lambda: engine.llm.sleep(2), "model.norm.weight", "--sleep-preserve")
    engine.llm.wake_up()
    refused(ww.UsageError, lambda: engine.ask("reset_weights"), "model.norm.weight")
    del model.value_head
    engine.assert_serves(trainer)


def test_a_weight_that_nothing_loads_is_refused(trainer_of, follow):
    trainer = trainer_of(llama())
    options = {"ignore": "model.norm.weight"}
    refused(ww.LayoutError, lambda: follow(trainer, options, load_format="dummy"), "random")


def test_a_pattern_that_matches_nothing_is_refused(trainer_of, follow):
    trainer = trainer_of(llama())
    refused(ww.LayoutError, lambda: follow(trainer, {"ignore": "typo"}), "matches nothing")


def test_the_back_end_must_be_selected(trainer_of, follow):
    trainer = trainer_of(llama())
    refused(
        ww.UsageError, lambda: follow(trainer, weight_transfer_config=None), "backend=weightwire"
    )


def test_another_release_is_refused(trainer_of, follow, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    refused(ww.UsageError, lambda: follow(trainer_of(llama())), "0.36.0", "vllm==0.35.*")


def test_an_engine_that_does_not_select_it_is_left_alone(trainer_of, own, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    engine = own(Engine(trainer_of(llama()).checkpoint, weight_transfer_config=None))
    assert engine.finish(engine.submit([1, 2], 2))[1] == [("default", 0, 2)]
