"""Names and layouts of loaded checkpoints, PEFT's layers, and the comparison with a checkpoint."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from common import deliver, refused
from models import SIZES, assert_same, llama, make, nudge, poisoned, qwen_moe
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping, core_model_loading

import weightwire as ww
from weightwire.torch import Publisher, Subscriber
from weightwire.torch._boxes import boxes_of_run

SEEING, TEXT = transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
TOWER = "model.language_model."


def seeing(kind, **text):
    config = transformers.AutoConfig.for_model(kind, text_config=SIZES | text, vision_config=VISION)
    torch.manual_seed(0)
    return SEEING.from_config(config)


def published(publisher, folder):
    return load_file(ww.save_checkpoint(publisher.address, folder / "ours").file)


@pytest.fixture
def tower(tmp_path):
    """A text tower, and all of the model that it was loaded from."""
    seeing("qwen3_5_moe", **LINEAR, **EXPERTS).save_pretrained(tmp_path)
    return TEXT.from_pretrained(tmp_path), poisoned(SEEING.from_pretrained(tmp_path))


def test_a_text_tower_has_its_checkpoints_names(connect, tower, tmp_path):
    trainer, engine = tower
    publisher, _ = connect(trainer, engine, {"ignore": "model.visual.*"})
    assert_same(engine.model.language_model.state_dict(), trainer.model.state_dict())
    theirs = load_file(tmp_path / "model.safetensors")
    assert_same(
        published(publisher, tmp_path), {n: t for n, t in theirs.items() if "visual" not in n}
    )

    # So has one that a trainer fills by itself, and an engine need not ask for those names.
    filled, plain = (
        make(transformers.AutoConfig.from_pretrained(tmp_path).text_config, 2),
        make(trainer.config, 1),
    )
    filled.name_or_path = str(tmp_path)
    other, _ = connect(filled, plain, {"checkpoint_names": False})
    assert other.names == publisher.names
    assert_same(plain.state_dict(), filled.state_dict())

    # Either of them also fills a tower that was never loaded.
    for source in (trainer, SEEING.from_pretrained(tmp_path)):
        new = poisoned(make(trainer.config, 1))
        connect(source, new)
        assert_same(new.state_dict(), trainer.state_dict())


@pytest.mark.parametrize(
    ("publishing", "subscribing"),
    [
        ({"rename": {r"^model\.": TOWER}}, {}),
        ({}, {"rename": {TOWER: "model."}}),
        ({"overrides": {"model.layers.*": {"allow_nonfinite": True}}}, {}),
        ({"rename": {TOWER: "tower."}}, {"rename": {TOWER: "tower."}}),
    ],
)
def test_programs_that_mended_the_names_keep_working(connect, tower, publishing, subscribing):
    trainer, engine = tower
    connect(trainer, engine, {"ignore": "model.visual.*"} | subscribing, **publishing)
    assert_same(engine.model.language_model.state_dict(), trainer.model.state_dict())


def test_experts_that_are_transposed_on_disk_travel_so(connect, tmp_path, caplog):
    model = seeing("qwen3_vl_moe", **EXPERTS)
    released = {n: t.mT if ".experts." in n else t for n, t in model.state_dict().items()}
    model.config.save_pretrained(folder := tmp_path / "released")
    save_file({n: t.contiguous() for n, t in released.items()}, folder / "model.safetensors")
    trainer, engine = SEEING.from_pretrained(folder), poisoned(seeing("qwen3_vl_moe", **EXPERTS))
    publisher, subscriber = connect(trainer, engine)
    assert_same(published(publisher, tmp_path), released)
    nudge(trainer, 1)
    deliver(publisher, subscriber, 1)
    assert_same(engine.state_dict(), trainer.state_dict())
    assert not subscriber._fillers, "they are written in place"

    shutil.rmtree(folder)
    connect(trainer, poisoned(engine))
    assert_same(engine.state_dict(), trainer.state_dict())
    assert "transposed" in caplog.text


@pytest.fixture(params=["fused", "interleaved"])
def fusing_llama(request, monkeypatch):
    """Its checkpoints hold each MLP's gate and up as one tensor."""
    operations = [core_model_loading.Chunk(0)]
    if request.param == "interleaved":
        operations.insert(0, core_model_loading.Interleave(0))
    parts = ["gate_proj.weight", "up_proj.weight"]
    converter = core_model_loading.WeightConverter("both.weight", parts, operations)
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    monkeypatch.setitem(
        conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [converter]
    )


@pytest.mark.usefixtures("fusing_llama")
def test_tensors_that_are_joined_on_disk_travel_so(connect, tmp_path):
    llama().save_pretrained(tmp_path)
    trainer = with_peft(TEXT.from_pretrained(tmp_path), target_modules=["up_proj"])
    engine = poisoned(llama())
    publisher, subscriber = connect(trainer, engine)
    nudge(trainer, 1)
    deliver(publisher, subscriber, 1)
    merged = trainer.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same(published(publisher, tmp_path), load_file(tmp_path / "model.safetensors"))
    assert "model.layers.0.mlp.both.weight" in published(publisher, tmp_path)
    assert_same(engine.state_dict(), merged.state_dict())
    assert subscriber.compare_with_checkpoint(tmp_path) == ww.Comparison([], [], [])


@pytest.mark.parametrize("shape", [(), (5,), (4, 3), (3, 1, 2, 4)])
def test_any_run_of_elements_is_cut_into_boxes(shape):
    values = torch.arange(torch.Size(shape).numel())
    for start in range(len(values)):
        for end in range(start, len(values) + 1):
            found = torch.full(shape, -1)
            for box, offset in boxes_of_run(values[start:end], shape, start):
                found[tuple(slice(o, o + n) for o, n in zip(offset, box.shape, strict=True))] += (
                    box + 1
                )
            assert torch.equal(found.view(-1), values.where((values >= start) & (values < end), -1))


def with_peft(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))


def tied(seed=0):
    return llama(seed, tie_word_embeddings=True)


def gpt_oss(seed=0):
    return make(
        transformers.GptOssConfig(**SIZES, num_local_experts=3, num_experts_per_tok=2), seed
    )


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TOKENS = {"target_modules": ["q_proj"], "trainable_token_indices": [4, 900]}
CONFIGURED = {
    "all linear layers and experts": (qwen_moe, {"target_modules": "all-linear"}),
    "transposed experts": (gpt_oss, {"target_modules": [], "target_parameters": STACKS}),
    "tokens": (llama, TOKENS),
    "tied tokens": (tied, TOKENS),
    "tied embeddings": (tied, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied and saved": (
        tied,
        {
            "target_modules": ["q_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
}


@torch.no_grad()
def assert_same_logits(engine, trainer):
    ids = torch.tensor([[3, 4, 5, 900, 7, 8]])
    found, expected = (each.eval()(input_ids=ids).logits for each in (engine, trainer))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lora", ["merged", "adapters"])
@pytest.mark.parametrize("kind", CONFIGURED)
def test_lora_as_people_configure_it(connect, kind, lora):
    build, settings = CONFIGURED[kind]
    trainer, engine = with_peft(build(), **settings), build(1)
    if lora == "adapters":
        others = (
            {"trainable_token_indices": [1, 2]} if "trainable_token_indices" in settings else {}
        )
        engine = with_peft(engine, lora_alpha=3, **settings | others)
    publisher, subscriber = connect(trainer, engine, lora=lora)
    nudge(trainer, 1)
    deliver(publisher, subscriber, 1)
    assert_same_logits(engine, trainer)


def test_an_adapter_on_one_of_two_tied_weights_needs_an_engine_that_unties_them(connect):
    trainer = with_peft(tied(), target_modules=["embed_tokens"])
    nudge(trainer, 1)
    refused(ww.LayoutError, lambda: connect(trainer, tied()), "untie")
    connect(trainer, engine := llama(1))
    assert_same_logits(engine, trainer)


def test_an_adapters_file_fills_an_engines_adapter(own, tmp_path):
    trainer, engine = (with_peft(qwen_moe(), target_modules="all-linear") for _ in range(2))
    nudge(trainer, 1)
    trainer.save_pretrained(tmp_path / "checkpoint-5")
    own(Subscriber(engine, own(ww.CheckpointPublisher("127.0.0.1:0", tmp_path)).address)).sync()
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_module_is_compared_with_a_checkpoint(connect, tmp_path):
    trainer, engine = qwen_moe(), qwen_moe(1).bfloat16()
    options = {"ignore": "model.norm.weight"}
    _, subscriber = connect(trainer, engine, options, serve_as="bfloat16")
    other = copy.deepcopy(trainer)
    other.model.layers[1].mlp.experts.down_proj.data[6, 3, 1] += 1
    other.model.norm.weight.data += 1
    other.model.layers[0].self_attn.k_norm.weight = torch.nn.Parameter(torch.ones(3))
    other.value_head = torch.nn.Linear(1, 1, bias=False)
    del other.model.layers[0].input_layernorm
    other.save_pretrained(tmp_path)
    assert subscriber.compare_with_checkpoint(tmp_path) == ww.Comparison(
        different=[
            "model.layers.0.self_attn.k_norm.weight",
            "model.layers.1.mlp.experts.down_proj",
            "model.norm.weight",
        ],
        undeclared=["model.norm.weight", "value_head.weight"],
        absent=["model.layers.0.input_layernorm.weight"],
    )


def test_a_publisher_can_be_made_after_a_save(tmp_path):
    model = make(transformers.ApertusConfig(**SIZES), 0)
    model.save_pretrained(tmp_path)
    with Publisher(model) as publisher:
        assert list(publisher.names) == list(model.state_dict())
