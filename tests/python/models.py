"""Tiny models, and plain PyTorch as the oracle."""

import torch
import transformers

SIZES = {
    "vocab_size": 1030,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "eos_token_id": None,
}


def make(config, seed):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def llama(seed=0, **changes):
    return make(transformers.LlamaConfig(**{**SIZES, **changes}), seed)


def qwen_moe(seed=0, **changes):
    # Square on purpose, so that a transposed stack has the right shape. Two ranks cut 7 unevenly.
    experts = {"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes = SIZES | experts | {"tie_word_embeddings": True} | changes
    return make(transformers.Qwen3MoeConfig(**sizes), seed)


@torch.no_grad()
def poisoned(model):
    for parameter in model.parameters():
        parameter.fill_(float("nan"))
    return model


@torch.no_grad()
def nudge(model, seed, size=0.05):
    dice = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(size * torch.randn(parameter.shape, generator=dice).to(parameter))


def bits(tensor):
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)


def assert_same(found, expected, dtype=None):
    """Compares two state dicts bit for bit, after casting the expected one."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape, name
        assert torch.equal(bits(found[name]), bits(tensor.to(dtype or tensor.dtype))), name
