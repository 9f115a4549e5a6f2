"""Each architecture is saved and loaded again. The oracle is transformers' own save and load."""

import copy

import peft
import pytest
import torch
from architectures import KINDS, maker_of, tiny
from following import follow, train
from models import assert_same, poisoned
from safetensors.torch import load_file

import weightwire as ww
from weightwire.torch import Subscriber

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", params=KINDS)
def load(request, tmp_path_factory):
    kind, first = request.param, tmp_path_factory.mktemp("checkpoint")
    tiny(kind).save_pretrained(first)

    def load(folder=first, dtype=torch.float32):
        return maker_of(kind).from_pretrained(folder, dtype=dtype)

    return load


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_engine_equals_a_load_of_the_trainers_save(load, dtype, tmp_path):
    trainer, engine = load(), poisoned(load(dtype=dtype))
    published = follow(trainer, engine, save_to=tmp_path / "ours", serve_as=dtype)
    trainer.save_pretrained(tmp_path)
    assert_same(engine.state_dict(), load(tmp_path, dtype).state_dict())
    saved = load_file(tmp_path / "model.safetensors")
    if dtype == "float32":  # engines of other makes go by the file
        assert_same({name: published[name] for name in saved}, saved)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_so_does_one_that_follows_that_save(load, dtype, tmp_path, own):
    trainer, engine = load(), poisoned(load(dtype=dtype))
    train(trainer)
    trainer.save_pretrained(tmp_path)
    publisher = own(ww.CheckpointPublisher("127.0.0.1:0", tmp_path, serve_as=dtype))
    subscriber = own(Subscriber(engine, publisher.address))
    subscriber.sync()
    assert_same(engine.state_dict(), load(tmp_path, dtype).state_dict())
    assert subscriber.compare_with_checkpoint(tmp_path) == ww.Comparison([], [], [])


def test_lora_on_all_linear_layers_is_merged(load, tmp_path):
    try:
        trainer = peft.get_peft_model(load(), peft.LoraConfig(r=4, target_modules="all-linear"))
    except ValueError as error:
        pytest.skip(f"PEFT refuses it: {error}")
    engine = poisoned(load())
    follow(trainer, engine)
    copy.deepcopy(trainer).merge_and_unload().save_pretrained(tmp_path)
    # The product of a stack's factors may be summed in another order.
    torch.testing.assert_close(engine.state_dict(), load(tmp_path).state_dict(), atol=1e-6, rtol=0)
