"""weightwire.torch, in one process."""

import copy

import peft
import pytest
import torch
import transformers
from common import deliver, refused, stage
from models import SIZES, assert_same, bits, llama, make, nudge, poisoned, qwen_moe
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef

import weightwire as ww
from weightwire.torch import Publisher, Subscriber


def with_lora(model, alpha=8, **changes):
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **changes}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=alpha, **settings))


def test_parameters_are_cast_and_buffers_are_not(connect):
    def network(dtype):
        model = nn.Sequential(nn.Linear(5, 7, dtype=dtype), nn.BatchNorm1d(7))
        model.register_buffer("cache", torch.rand(3), persistent=False)
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    trainer, engine = network(torch.float32), network(torch.bfloat16)
    cache = engine.cache.clone()
    overrides = {"1.*": {"serve_as": None}, "mask": {"allow_nonfinite": True}}
    publisher, subscriber = connect(trainer, engine, serve_as="bfloat16", overrides=overrides)
    trainer(torch.randn(9, 5))
    changed = deliver(publisher, subscriber, 1).changed
    assert changed == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert_same(engine[0].state_dict(), trainer[0].state_dict(), torch.bfloat16)
    assert_same(engine[1].state_dict(), trainer[1].state_dict())
    subscriber.suspend()
    assert subscriber.resume() == ["cache"] and torch.equal(engine.cache, cache)


def test_tied_weights(connect, own, tmp_path):
    trainer = llama(tie_word_embeddings=True)
    for tied in (True, False):
        engine = poisoned(llama(tie_word_embeddings=tied))
        connect(trainer, engine)
        assert_same(engine.state_dict(), trainer.state_dict())
    refused(
        ww.LayoutError,
        lambda: connect(llama(), llama(tie_word_embeddings=True)),
        "lm_head",
        "untie",
    )

    trainer.save_pretrained(tmp_path)
    checkpoint = own(ww.CheckpointPublisher("127.0.0.1:0", tmp_path))
    engine = poisoned(llama(tie_word_embeddings=True))
    own(Subscriber(engine, checkpoint.address)).sync()
    assert_same(engine.state_dict(), trainer.state_dict())
    refused(
        ww.LayoutError,
        lambda: Subscriber(llama(), checkpoint.address),
        "'lm_head.weight' is not published",
    )


def test_wrappers_map_by_a_visible_rule(connect):
    model = with_lora(llama())
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    publisher, subscriber = connect(torch.compile(model), llama())
    wrapped = (
        "_orig_mod.base_model.model.model.layers.0._checkpoint_wrapped_module"
        ".self_attn.q_proj.base_layer.weight"
    )
    assert publisher.names[wrapped] == ["model.layers.0.self_attn.q_proj.weight"]
    assert list(subscriber.names) == list(llama().state_dict())


def test_every_mismatch_is_listed_at_once(own):
    def linears(**sizes):
        return nn.ModuleDict({name: nn.Linear(n, 2, bias=False) for name, n in sizes.items()})

    trainer = linears(same=3, unused=3, other=3)
    address = own(Publisher(trainer)).address
    engine = linears(same=3, twin=3, unfilled=3, other=4)
    refused(
        ww.LayoutError,
        lambda: Subscriber(engine, address, rename={"twin": "same"}, ignore=["typo*"]),
        "'unused.weight' is published",
        "'unfilled.weight' is not published",
        "'same.weight' and 'twin.weight' both become",
        "'other.weight' is [2, 4] here",
        "'typo*', which matches nothing",
    )
    own(Subscriber(engine, address, ignore=["un*", "twin.*", "other.*"]))
    refused(
        ww.LayoutError,
        lambda: Publisher(
            trainer, ignore=["unused.*"], trainer_only="head", rename={"other": "same"}
        ),
        "'unused.weight' trains",
        "'head', which matches nothing",
        "both become",
    )
    assert list(own(Publisher(trainer, trainer_only=["un*", "o*"])).names) == ["same.weight"]
    refused(ww.UsageError, lambda: Publisher(trainer.state_dict()), "no torch.nn.Module")
    refused(ww.LayoutError, lambda: Publisher(trainer.to("meta")), "'same.weight'", "meta")


@pytest.mark.parametrize(
    "build",
    [qwen_moe, lambda: make(transformers.MixtralConfig(**SIZES, num_local_experts=3), 0)],
)
def test_fused_experts_travel_as_the_checkpoint_has_them(connect, tmp_path, build):
    trainer, engine = build(), poisoned(build())
    publisher, subscriber = connect(trainer, engine)
    with torch.no_grad():
        trainer.model.layers[1].mlp.experts.gate_up_proj[2, 3, 7] += 1
    (changed,) = deliver(publisher, subscriber, 1).changed
    assert changed.endswith(("experts.2.gate_proj.weight", "experts.2.w1.weight"))
    assert_same(engine.state_dict(), trainer.state_dict())

    trainer.save_pretrained(tmp_path / "theirs")
    theirs = load_file(tmp_path / "theirs" / "model.safetensors")
    ours = load_file(ww.save_checkpoint(publisher.address, tmp_path / "ours").file)
    assert set(ours) - set(theirs) <= {"lm_head.weight"}
    assert_same({name: ours[name] for name in theirs}, theirs)


@pytest.mark.parametrize(
    "build, targets",
    [
        (llama, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        (
            lambda: make(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50), 0),
            {"target_modules": ["c_attn"], "fan_in_fan_out": True},
        ),
    ],
)
def test_merged_lora_is_added_once_and_the_base_is_never_written(connect, build, targets):
    trainer, engine = with_lora(build(), **targets), poisoned(build())
    frozen = {n: bits(p).clone() for n, p in trainer.named_parameters() if not p.requires_grad}
    publisher, subscriber = connect(trainer, engine)
    for step in range(1, 101):
        nudge(trainer, step, 0.01)
        publisher.publish(step)
    subscriber.sync()
    assert all(torch.equal(bits(trainer.get_parameter(n)), old) for n, old in frozen.items())
    expected = copy.deepcopy(trainer).merge_and_unload().state_dict()
    assert_same(engine.state_dict(), expected)
    trainer.merge_adapter()
    deliver(publisher, subscriber, 101)
    assert_same(engine.state_dict(), expected)


def test_adapters_switch_together_and_must_have_a_place(connect):
    trainer, engine = with_lora(llama()), poisoned(with_lora(llama()))
    publisher, subscriber = connect(trainer, engine, lora="adapters")
    before = subscriber.version.cache_key
    nudge(trainer, 1)
    update = deliver(publisher, subscriber, 1)
    assert {name.split(".")[-2] for name in update.changed} == {"lora_A", "lora_B"}
    assert update.version.cache_key != before
    assert_same(engine.state_dict(), trainer.state_dict())

    address = publisher.address
    refused(
        ww.LayoutError, lambda: Subscriber(llama(), address), "q_proj.lora_A.weight' is published"
    )

    refused(
        ww.LayoutError, lambda: Publisher(trainer, lora="adapters", ignore=["*lora_*"]), "trains"
    )
    refused(
        ww.LayoutError, lambda: Publisher(with_lora(llama(), use_dora=True)), "q_proj", "adapters"
    )


def test_the_engine_takes_the_trainers_scaling(connect):
    trainer, engine = with_lora(llama()), with_lora(llama(), alpha=32)
    publisher, subscriber = connect(trainer, engine, lora="adapters")
    ids = torch.arange(5)[None]
    layer = trainer.base_model.model.model.layers[0].self_attn.q_proj
    changes = (lambda: None, lambda: layer.set_scale("default", 3), trainer.merge_adapter)
    for step, change in enumerate(changes, 1):
        change()
        deliver(publisher, subscriber, step)
        assert torch.equal(engine(ids).logits, trainer(ids).logits)
    trainer.unmerge_adapter()
    trainer.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    trainer.set_adapter("other")
    refused(ww.LayoutError, lambda: publisher.publish(9), "another active adapter")


def test_adapters_of_other_kinds_are_sent_whole_or_refused(connect):
    attention = with_lora(nn.Sequential(nn.MultiheadAttention(8, 2)), target_modules=["0"])
    refused(ww.LayoutError, lambda: Publisher(attention), "no weight to merge")
    config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)
    trainer, engine = (peft.get_peft_model(llama(), config) for _ in range(2))
    nudge(trainer, 1)
    refused(ww.LayoutError, lambda: Publisher(trainer), "only plain LoRA")
    connect(trainer, engine, lora="adapters")
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_tensor_that_has_outgrown_its_config_is_sent_whole(connect):
    trainer, engine = qwen_moe(0), qwen_moe(1)
    for model in (trainer, engine):
        model.lm_head = nn.Linear(64, 1100, bias=False)
    connect(trainer, engine)
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_suspended_module_may_free_its_weights(connect):
    trainer, engine = llama(), llama(1)
    _, subscriber = connect(trainer, engine)
    storage = StorageWeakRef(engine.lm_head.weight.untyped_storage())
    subscriber.suspend()
    engine.to("meta")
    assert storage.expired()
    engine.to_empty(device="cpu")
    subscriber.resume()
    subscriber.sync()
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_trainer_that_comes_back_with_more_tensors_is_not_followed(connect, own):
    publisher, subscriber = connect(llama(), llama())
    address, before = publisher.address, subscriber.version
    publisher.close()
    own(Publisher(llama(num_hidden_layers=3), address)).publish(1)
    refused(ww.LayoutError, lambda: subscriber.sync(at_least=1), "no place for", "layers.2")
    assert (subscriber.version, subscriber.stale) == (before, True)


def test_a_trainer_may_come_back_with_another_name_for_a_tied_tensor(own):
    trainer, engine = llama(tie_word_embeddings=True), llama(1, tie_word_embeddings=True)
    with ww.Publisher() as first:
        for name, parameter in trainer.named_parameters():
            first.add(name, parameter.detach())
        first.start()
        address = first.address
        subscriber = own(Subscriber(engine, address))
    own(Publisher(trainer, address)).publish(1)
    subscriber.sync(at_least=1)
    assert_same(engine.state_dict(), trainer.state_dict())


def test_replaced_parameters_are_noticed_and_followed(connect):
    trainer, engine = llama(), llama()
    publisher, subscriber = connect(trainer, engine)
    trainer.load_state_dict(llama(1).state_dict(), assign=True)
    refused(ww.LayoutError, lambda: publisher.publish(1), "model.embed_tokens.weight", "rebind()")
    publisher.rebind()
    stage(publisher, 1)
    subscriber.pause_audit()
    engine.load_state_dict(llama().state_dict(), assign=True)
    refused(ww.LayoutError, subscriber.sync, "has moved")
    subscriber.rebind()
    subscriber.sync()
    assert_same(engine.state_dict(), llama(1).state_dict())
    trainer.to(torch.bfloat16)
    refused(ww.LayoutError, publisher.rebind, "was float32", "is bfloat16")


def test_advance_repairs_drift_and_syncs_what_does_not_fit(connect):
    trainer, engine = nn.Linear(2048, 2048), nn.Linear(2048, 2048)
    publisher, subscriber = connect(trainer, engine, {"device_budget": 8 << 20, "spill_budget": 0})
    assert subscriber.advance() is None
    engine.bias.data[0] += 1
    assert subscriber.verify() == ["bias"]
    assert subscriber.advance().changed == ["bias"]
    nudge(trainer, 1)
    publisher.publish(1)
    while subscriber.advance() is None:
        assert subscriber.version.step == 0
    assert_same(engine.state_dict(), trainer.state_dict())
