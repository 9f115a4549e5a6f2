"""QLoRA on real bitsandbytes, and torchao's tensor subclasses."""

import peft
import pytest
import torch
import transformers
from common import refused
from following import assert_same_logits, follow
from models import assert_same, llama, poisoned
from torchao import float8, quantization

import weightwire as ww
from weightwire.torch import Publisher, Subscriber

pytestmark = pytest.mark.filterwarnings("ignore")

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMS = {
    "nf4": FOUR_BITS,
    "stored as bfloat16": FOUR_BITS | {"bnb_4bit_quant_storage": torch.bfloat16},
    "stored as float32": FOUR_BITS | {"bnb_4bit_quant_storage": torch.float32},
    "double": FOUR_BITS | {"bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture
def quantised(tmp_path):
    def load(seed, form):
        llama(seed, intermediate_size=128).save_pretrained(tmp_path / str(seed))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / str(seed),
            quantization_config=transformers.BitsAndBytesConfig(**form),
            device_map="cpu",
            dtype=torch.float32,
        )
        for layer in model.modules():  # some CPUs would repack the weights in a forward pass
            layer.support_avx512bf16_for_cpu = False
        return model

    return load


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("form", FORMS)
def test_the_scales_travel_with_a_quantised_base(quantised, form):
    trainer, engine = (with_lora(quantised(seed, FORMS[form])) for seed in (0, 1))
    follow(trainer, engine, lora="adapters")
    assert_same(engine.state_dict(), trainer.state_dict())
    assert_same_logits(engine, trainer, 0)
    refused(ww.LayoutError, lambda: Publisher(trainer), "quantised", "dequantize=True")


@pytest.mark.parametrize("form", ["stored as bfloat16", "stored as float32", "double"])
def test_a_quantised_checkpoint_is_served_and_saved(quantised, form, tmp_path, own):
    trainer, engine = (quantised(seed, FORMS[form]) for seed in (0, 1))
    trainer.save_pretrained(tmp_path / "saved")
    publisher = own(ww.CheckpointPublisher("127.0.0.1:0", tmp_path / "saved", serve_as="float16"))
    own(Subscriber(engine, publisher.address)).sync()
    found, expected = (each.model.layers[1].mlp.state_dict() for each in (engine, trainer))
    assert_same(found, expected)


@pytest.mark.parametrize("form", ["stored as bfloat16", "double"])
def test_qlora_is_merged_for_a_plain_engine(quantised, form):
    trainer, engine = with_lora(quantised(0, FORMS[form])), poisoned(llama(intermediate_size=128))
    follow(trainer, engine, dequantize=True)
    assert_same_logits(engine, trainer, 1e-3)


def test_another_quantisation_is_refused(quantised):
    trainer = quantised(0, FOUR_BITS)
    for other in (FORMS["double"], {"load_in_4bit": True}):
        refused(ww.LayoutError, lambda other=other: follow(trainer, quantised(1, other)), "weight")


def test_float8_training_publishes_its_master_weights():
    trainer, engine = llama(), poisoned(llama())
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(trainer.model.layers, config=config)
    weight = trainer.model.layers[0].mlp.up_proj.weight
    assert type(weight) is not torch.nn.Parameter
    follow(trainer, engine)
    masters = {name: getattr(each, "_tensor", each) for name, each in trainer.state_dict().items()}
    assert_same(engine.state_dict(), masters)


def test_a_quantised_subclass_travels_as_its_parts():
    trainer, engine = llama(0), llama(1)
    for model in (trainer, engine):
        quantization.quantize_(model.model, quantization.Int8WeightOnlyConfig())
    follow(trainer, engine)
    assert_same_logits(engine, trainer, 0)
