"""A tiny model and task for TRL. The asynchronous trainer's own process imports the reward."""

import datasets
import tokenizers
import torch
import transformers
from models import llama

WORDS = ["<eos>", *(f"w{i}" for i in range(1029))]
DATA = datasets.Dataset.from_dict(
    {"prompt": [[{"role": "user", "content": f"w{i} w{i + 1}"}] for i in range(200)]}
)


def save_model(folder):
    model = llama(head_dim=32, eos_token_id=0, pad_token_id=0)
    model.save_pretrained(folder)
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "w0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"
    tokenizer.save_pretrained(folder)


def reward(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


@torch.no_grad()
def gap_to(server, model, folder):
    """The largest difference between the server's log-probabilities and `model`'s."""
    state = model.state_dict()
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if hasattr(model, "peft_config"):
        plain = type(model)(plain, model.peft_config["default"])
    plain.load_state_dict(state)
    [choice] = server.complete(prompt=[5, 6, 7], max_tokens=4, logprobs=0, ignore_eos=True)
    logits = plain.eval()(torch.tensor([[5, 6, 7, *choice["token_ids"]]])).logits[0, -5:-1]
    ours = logits.log_softmax(-1)[range(4), choice["token_ids"]]
    return float((ours - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max())
