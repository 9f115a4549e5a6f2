"""Real DeepSpeed, FSDP1 and Accelerate. The oracle is each one's own gathering of the model."""

import copy
import os

import peft
import pytest
import torch
import torch.distributed as dist
from common import LONG, refused
from forked_ranks import leader, of_all_ranks, on_ranks
from models import assert_same, llama, nudge, poisoned, qwen_moe
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import weightwire as ww
from weightwire.torch import Publisher, Subscriber

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate
import deepspeed

pytestmark = pytest.mark.filterwarnings("ignore")

# It would compile an extension for faster collectives.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

IDS = torch.arange(12).reshape(2, 6)
#: Neither two ranks nor three cut these on a row's end, and the experts' stacks have three axes.
MODELS = {"dense": lambda: llama(vocab_size=97, intermediate_size=95), "experts": qwen_moe}


def with_lora(model):
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj", "o_proj"], trainable_token_indices=[1, 48]
    )
    model = peft.get_peft_model(model, config)
    nudge(model, 1)
    return model


def follow(wrapped, engine, step, gathered, merges=False, **options):
    with Publisher(wrapped, **options) as pub, Subscriber(engine, leader(pub)) as sub:
        before = None
        for number in range(3):
            step()
            pub.publish(number)
            sub.sync(LONG, at_least=number)
            expected = gathered()
            if merges:  # the product for a part of one row may be summed in another order
                torch.testing.assert_close(engine.state_dict(), expected, atol=1e-6, rtol=0)
            else:
                assert_same(engine.state_dict(), expected, engine.dtype)
            assert before is None or any(not torch.equal(before[n], expected[n]) for n in before)
            before = expected
            dist.barrier()
        return sum(of_all_ranks(pub.stats().baseline_bytes))


def loss_of(wrapped):
    return wrapped(input_ids=IDS + dist.get_rank(), labels=IDS).loss


def under_deepspeed(model, stage, **more):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 100}
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 10**5)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, **more}
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step():
        engine.backward(loss_of(engine))
        engine.step()

    def gathered():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: each.detach().clone() for name, each in model.state_dict().items()}

    return engine, step, gathered


def zero_3(kind):
    model = MODELS[kind]()
    if kind == "experts":  # ranks route differently, and must gather alike
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.model.layers[0].mlp)])
    wrapped, step, gathered = under_deepspeed(model, 3, bf16={"enabled": True})
    assert any(each.ds_tensor.numel() % each.ds_shape[-1] for each in model.parameters())
    engine = poisoned(MODELS[kind]().bfloat16())
    baselines = follow(wrapped, engine, step, gathered)
    assert baselines < 1.5 * sum(each.nbytes for each in engine.parameters())


@pytest.mark.parametrize(("ranks", "kind"), [(2, "dense"), (3, "dense"), (3, "experts")])
def test_zero_3(ranks, kind):
    on_ranks(ranks, zero_3, kind)


def merged(state, build):
    plain = build()
    plain.load_state_dict(state)
    return plain.merge_and_unload().state_dict()


def zero_3_with_lora():
    def build():
        return with_lora(MODELS["dense"]())

    wrapped, step, gathered = under_deepspeed(build(), 3)
    follow(
        wrapped, poisoned(MODELS["dense"]()), step, lambda: merged(gathered(), build), merges=True
    )


def test_lora_is_merged_under_zero_3():
    on_ranks(3, zero_3_with_lora)


def zero_2():
    wrapped, step, gathered = under_deepspeed(llama(), 2)
    follow(wrapped, poisoned(llama()), step, gathered)
    # As programs had to, when names kept the engine's prefix.
    options = {"rename": {r"^module\.": ""}, "overrides": {"lm_head.*": {"serve_as": None}}}
    follow(wrapped, poisoned(llama()), step, gathered, **options)
    with Publisher(wrapped, trainer_only=["module.lm_head.*"]) as publisher:
        assert "module.lm_head.weight" not in publisher.names

    model = llama()
    with Publisher(model) as early:
        under_deepspeed(model, 3)
        refused(ww.LayoutError, lambda: early.publish(0), "has moved")
        refused(ww.LayoutError, early.rebind, "make a new publisher")
    with Publisher(llama()) as publisher:
        refused(ww.LayoutError, lambda: Subscriber(model, leader(publisher)), "can only publish")
        dist.barrier()


def test_zero_2_and_what_zero_3_refuses():
    on_ranks(2, zero_2)


def under_fsdp1(model, **options):
    layers = {type(each) for each in model.modules() if "DecoderLayer" in type(each).__name__}
    wrapped = fsdp.FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy(layers), **options
    )
    optimizer = torch.optim.AdamW(wrapped.parameters(), 0.01)

    def step():
        loss_of(wrapped).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            loss_of(wrapped)  # it leaves the root's parameters gathered

    return wrapped, step, lambda: copy.deepcopy(wrapped.state_dict())


def fsdp1(kind, options):
    wrapped, step, gathered = under_fsdp1(MODELS[kind](), **options)
    follow(wrapped, poisoned(MODELS[kind]().bfloat16()), step, gathered, serve_as="bfloat16")
    refused(ww.LayoutError, lambda: Publisher(wrapped.module), "outermost wrapper")


@pytest.mark.parametrize(
    ("ranks", "kind", "options"),
    [
        (2, "dense", {"use_orig_params": True}),
        (3, "dense", {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16)}),
        (3, "experts", {"use_orig_params": True}),
        (2, "experts", {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}),
        (2, "dense", {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD}),
    ],
)
def test_fsdp1(ranks, kind, options):
    on_ranks(ranks, fsdp1, kind, options)


def fsdp1_that_casts_buffers():
    def build():
        model = llama()
        model.model.register_buffer("bias", torch.linspace(0, 1, 7))
        return model

    wrapped, step, _ = under_fsdp1(
        build(), mixed_precision=fsdp.MixedPrecision(*[torch.bfloat16] * 3)
    )
    engine = build()
    with Publisher(wrapped) as pub, Subscriber(engine, leader(pub)) as sub:
        step()
        pub.publish(0)
        sub.sync(LONG)
        assert torch.equal(engine.model.bias, torch.linspace(0, 1, 7).bfloat16().float())
        dist.barrier()


def test_a_publisher_may_be_made_before_fsdp1_has_cast_its_buffers():
    on_ranks(2, fsdp1_that_casts_buffers)


def fsdp1_with_lora():
    def build():
        return with_lora(MODELS["dense"]())

    wrapped, step, gathered = under_fsdp1(build(), use_orig_params=True)
    follow(
        wrapped, poisoned(MODELS["dense"]()), step, lambda: merged(gathered(), build), merges=True
    )


def test_lora_is_merged_under_fsdp1():
    on_ranks(3, fsdp1_with_lora)


def prepared_by_accelerate():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = llama()
    wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    assert wrapped is not model

    def step():
        accelerator.backward(loss_of(wrapped))
        optimizer.step()
        optimizer.zero_grad()

    follow(wrapped, poisoned(llama()), step, lambda: copy.deepcopy(model.state_dict()))


def test_a_model_that_accelerate_has_prepared():
    on_ranks(2, prepared_by_accelerate)
