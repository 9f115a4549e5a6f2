"""Megatron-Core trains a small mixture of experts on four ranks, and an engine follows."""

import argparse
import logging
import os
import queue
import sys
import tempfile
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
import transformers

import weightwire.torch

RANKS = 4
TOLERANCE = 1e-3
MODEL = transformers.Qwen3MoeConfig(
    vocab_size=250,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=16,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    norm_topk_prob=True,
)
ARCHITECTURE = {
    "qk_layernorm": True,
    "num_moe_experts": MODEL.num_experts,
    "moe_router_topk": MODEL.num_experts_per_tok,
    "moe_ffn_hidden_size": MODEL.moe_intermediate_size,
}


def counting(seed: int, rows: int) -> torch.Tensor:
    """What is learnt: each row counts up by three, from a random number."""
    first = torch.randint(MODEL.vocab_size, (rows, 1), generator=torch.manual_seed(seed))
    return (first + 3 * torch.arange(17)) % MODEL.vocab_size


def train(rank: int, flags: argparse.Namespace, meeting: str, to_engine: Any) -> None:
    if flags.device == "cpu":
        import megatron_on_cpu

        megatron_on_cpu.install()
        torch.set_num_threads(1)
    else:
        torch.cuda.set_device(rank)
    # Each rank would repeat Megatron's notes on the optional packages that it lacks.
    warnings.simplefilter("ignore")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    from megatron.core import parallel_state
    from training import Layout, Training

    import weightwire.megatron

    backend = "gloo" if flags.device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{meeting}/ranks", rank=rank, world_size=RANKS)
    layout = Layout(
        flags.tp, flags.pp, flags.vpp if min(flags.pp, flags.vpp) > 1 else None, flags.ep
    )
    training = Training(MODEL, layout, flags.lr, **ARCHITECTURE)

    with weightwire.megatron.Publisher(training.chunks, config=MODEL) as publisher:
        if rank == 0:
            to_engine.put(publisher.address)
        dist.barrier()
        for step in range(1, flags.steps + 1):
            loss = training.step(
                counting(RANKS * step + parallel_state.get_data_parallel_rank(), 16)
            )
            # The parameters have not been gathered since that step, and need not be.
            ticket = publisher.publish(step)
            logits = training.logits(counting(0, 4))
            if rank == RANKS - 1:
                assert logits is not None
                to_engine.put((step, loss, logits.cpu().numpy()))
            ticket.wait("live", timeout=300, min_replicas=1)
    dist.destroy_process_group()


def serve(flags: argparse.Namespace, ranks: Any, from_trainer: Any) -> int:
    def receive() -> Any:
        while True:
            try:
                return from_trainer.get(timeout=1)
            except queue.Empty:
                ranks.join(timeout=0)  # raises if one has failed

    engine = transformers.AutoModelForCausalLM.from_config(MODEL).eval()
    losses, gaps = [], []
    with weightwire.torch.Subscriber(engine, receive()) as subscriber, torch.no_grad():
        for _ in range(flags.steps):
            step, loss, theirs = receive()
            subscriber.sync(at_least=step)
            ours = engine(counting(0, 4)[:, :-1]).logits
            losses.append(loss)
            gaps.append(float((ours - torch.from_numpy(theirs)).abs().max()))
            print(f"step {step:2}: loss {loss:.3f}, logits differ by {gaps[-1]:.1e}", flush=True)
        while not ranks.join():
            pass
    checks = {
        f"after each step, the engine's logits are within {TOLERANCE} of the trainer's": (
            all(gap < TOLERANCE for gap in gaps)
        ),
        "the loss falls": losses[-1] < losses[0],
    }
    for check, holds in checks.items():
        print("ok    " if holds else "FAILED", check)
    return 0 if all(checks.values()) else 1


def main() -> int:
    parser = argparse.ArgumentParser("./run example megatron", description=__doc__)
    for flag, default, meaning in (
        ("--steps", 20, "optimizer steps"),
        ("--tp", 1, "tensor parallelism"),
        ("--pp", 2, "pipeline parallelism"),
        ("--vpp", 2, "virtual pipeline stages"),
        ("--ep", 2, "expert parallelism"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--lr", type=float, default=3e-3, help="Adam's (default: %(default)s)")
    flags = parser.parse_args()
    if flags.steps < 2:
        parser.error("give 2 or more steps")
    has_gpus = torch.cuda.device_count() >= RANKS and "cuda" in weightwire.built_with
    flags.device = "cuda" if has_gpus else "cpu"
    if not has_gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    print(f"starting {RANKS} Megatron ranks on the {'GPUs' if has_gpus else 'CPU'}", flush=True)
    messages = torch.multiprocessing.get_context("spawn").Queue()
    with tempfile.TemporaryDirectory() as meeting:
        ranks = torch.multiprocessing.spawn(
            train, (flags, meeting, messages), RANKS, join=False, daemon=True
        )
        try:
            return serve(flags, ranks, messages)
        except weightwire.Error:
            ranks.join(timeout=10)  # a rank's own error says more
            raise


if __name__ == "__main__":
    sys.exit(main())
