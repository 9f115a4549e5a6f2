"""Modules that change after the start, and state that is no parameter."""

import peft
import pytest
import torch
from common import deliver, refused, stage
from models import assert_same, llama, nudge, poisoned, qwen_moe
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import weightwire as ww
from weightwire.torch import Publisher

CHANGES = {
    "an adapter": lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=["q_proj"])),
    "a module": lambda m: m.model.add_module("value_head", nn.Linear(2, 2)),
    "a parameter": lambda m: m.model.norm.register_parameter("more", nn.Parameter(torch.ones(1))),
    "a buffer": lambda m: m.model.norm.register_buffer("more", torch.ones(1)),
    "a bias where none was": lambda m: setattr(m.lm_head, "bias", nn.Parameter(torch.ones(1030))),
    "a layer less": lambda m: m.model.layers.pop(1),
    "a larger vocabulary": lambda m: setattr(m, "lm_head", nn.Linear(64, 1100, bias=False)),
    "a parametrization": lambda m: parametrizations.weight_norm(m.lm_head),
}


@pytest.mark.parametrize("side", ["publisher", "subscriber"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_gains_or_loses_a_tensor_is_refused(connect, change, side):
    trainer, engine = llama(), llama()
    publisher, subscriber = connect(trainer, engine)
    stage(publisher, 1)
    CHANGES[change](trainer if side == "publisher" else engine)
    call = (lambda: publisher.publish(2)) if side == "publisher" else subscriber.sync
    for _ in range(2):
        refused(ww.LayoutError, call, f"since the {side} was made", "make a new one")


def test_modules_that_are_wrapped_or_replaced_by_their_like_are_followed(connect):
    trainer, engine = llama(), poisoned(llama())
    publisher, subscriber = connect(trainer, engine)
    trainer.model.layers[0] = checkpoint_wrapper(trainer.model.layers[0])
    trainer.model.norm.register_buffer("cache", torch.ones(1), persistent=False)
    nudge(trainer, 1)
    deliver(publisher, subscriber, 1)
    assert_same(engine.state_dict(), trainer.state_dict())

    trainer.model.layers[1] = llama(1).model.layers[0]
    refused(ww.LayoutError, lambda: publisher.publish(2), "layers.1.", "rebind()")
    publisher.rebind()
    deliver(publisher, subscriber, 2)
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_parameter_that_takes_another_name_is_refused(own):
    publisher = own(Publisher(model := nn.Linear(2, 2)))
    model.other = model._parameters.pop("bias")
    refused(ww.LayoutError, lambda: publisher.publish(0), "'other' is new", "'bias' has gone")


def test_a_merged_layer_may_be_replaced_and_take_another_adapter(connect):
    def adapter():
        return peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)

    trainer, engine = peft.get_peft_model(llama(), adapter()), poisoned(llama())
    publisher, subscriber = connect(trainer, engine)
    trainer.add_adapter("other", adapter())
    trainer.set_adapter("other")
    trainer.model.model.layers[0].self_attn.q_proj.base_layer = nn.Linear(64, 128, bias=False)
    deliver(publisher, subscriber, 1)
    assert_same(engine.state_dict(), trainer.merge_and_unload().state_dict())


def test_an_adapter_that_comes_later_must_be_one_that_can_be_merged(own):
    trainer = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    publisher = own(Publisher(trainer))
    trainer.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    trainer.set_adapter("other")
    for _ in range(2):
        refused(ww.LayoutError, lambda: publisher.publish(0), "only plain LoRA")


def with_two_heads():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("other", config)
    return model


def test_switching_adapters_switches_their_saved_modules(connect):
    trainer, engine = with_two_heads(), llama()
    publisher, subscriber = connect(trainer, engine)
    ids = torch.arange(5)[None]
    for step, switch in enumerate(
        (lambda: trainer.set_adapter("other"), trainer.disable_adapter_layers), 1
    ):
        switch()
        nudge(trainer, step)
        refused(ww.LayoutError, lambda step=step: publisher.publish(step), "lm_head", "rebind()")
        publisher.rebind()
        deliver(publisher, subscriber, step)
        torch.testing.assert_close(engine(ids).logits, trainer(ids).logits, atol=1e-3, rtol=0)

    _, subscriber = connect(with_two_heads(), engine := with_two_heads(), lora="adapters")
    engine.set_adapter("other")
    refused(ww.LayoutError, subscriber.sync, "switch back")


def test_a_function_that_renames_is_asked_only_for_checkpoints_names(connect):
    trainer, engine = qwen_moe(), qwen_moe(1)
    with Publisher(trainer) as plain:
        table = {name: f"x.{name}" for names in plain.names.values() for name in names}
    rename = {"rename": table.__getitem__}
    publisher, subscriber = connect(trainer, engine, rename, **rename)
    publisher.rebind()
    subscriber.suspend()
    subscriber.resume()
    subscriber.sync()
    assert_same(engine.state_dict(), trainer.state_dict())


def test_what_is_left_out_may_come_later_but_not_begin_to_train(own):
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head0": nn.Linear(2, 2)})
    model.body.bias.requires_grad_(False)
    publisher = own(Publisher(model, trainer_only="head*", ignore="body.bias"))
    model["head1"] = nn.Linear(2, 2)
    assert publisher.publish(0).wait().version.step == 0
    model.body.bias.requires_grad_(True)
    refused(ww.LayoutError, lambda: publisher.publish(1), "body.bias", "begun to train")


class WithExtraState(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2)
        self.state = {"scales": [torch.full([3], value)], "temperature": value, "kind": "plain"}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class SavesMore(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2)
        self.scale = torch.tensor([value])

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale.clone()


class LoadsMore(SavesMore):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale = state.pop(prefix + "scale")
        super()._load_from_state_dict(state, prefix, *rest)


def test_state_that_a_module_saves_by_itself_travels(connect):
    trainer, engine = (nn.Sequential(WithExtraState(v), LoadsMore(v)) for v in (0.1, 7.0))
    publisher, subscriber = connect(trainer, engine)
    assert engine[0].state["temperature"] == 0.1
    trainer[0].state |= {"scales": [torch.arange(3.0)], "temperature": 0.7}
    trainer[1].scale = torch.tensor([5.0])
    deliver(publisher, subscriber, 1)
    assert engine[0].state["scales"][0].tolist() == [0, 1, 2]
    assert (engine[0].state["temperature"], engine[1].scale.item()) == (0.7, 5)

    # An engine that has no such state has no use for it.
    plain = nn.Linear(2, 2)
    connect(trainer[0], plain)
    assert torch.equal(plain.weight, trainer[0].weight)
    refused(ww.LayoutError, lambda: connect(SavesMore(1.0), SavesMore(2.0)), "not loaded")


def test_a_tensor_that_trains_and_is_no_parameter_is_refused():
    model = nn.Linear(2, 2)
    model.temperature = torch.ones(1, requires_grad=True)
    refused(ww.LayoutError, lambda: Publisher(model), "'temperature' trains")
    with Publisher(model, trainer_only="temperature") as publisher:
        assert list(publisher.names) == ["weight", "bias"]
