"""One run of one of TRL's trainers. Only the import of the trainers is weightwire's."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import requests
import task
import torch
import transformers
import trl

from weightwire.trl import AsyncGRPOTrainer, GRPOTrainer


def reward(completions: list[Any], topic: list[str], **_: object) -> list[float]:
    return [
        task.reward(task.Problem("", each), completion[0]["content"])
        for completion, each in zip(completions, topic, strict=True)
    ]


class Checks(transformers.TrainerCallback):
    """Before each optimizer step, the server should have the weights that are about to change."""

    def __init__(self, url: str, folder: str) -> None:
        self.figures: dict[str, list[float]] = {"reward": [], "gap": []}
        self._url = url
        # The asynchronous trainer's own model takes only packed trees of tokens.
        self._plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        prompt = list(range(100, 110))
        request = {"prompt": prompt, "max_tokens": 4, "logprobs": 0, "ignore_eos": True}
        response = requests.post(
            f"{self._url}/v1/completions", json=request | {"return_token_ids": True}, timeout=600
        )
        [choice] = response.json()["choices"]
        self._plain.load_state_dict(model.state_dict())
        logits = self._plain(torch.tensor([prompt + choice["token_ids"]])).logits[0, -5:-1]
        ours = logits.log_softmax(-1)[range(4), choice["token_ids"]]
        theirs = torch.tensor(choice["logprobs"]["token_logprobs"])
        self.figures["gap"].append(float((ours - theirs).abs().max()))

    def on_log(
        self, args: Any, state: Any, *_: object, logs: dict[str, float], **__: object
    ) -> None:
        if "loss" not in logs:
            return
        # The asynchronous trainer logs no reward for a step in which no new group was scored.
        rewards = [logs["reward"]] if "reward" in logs else []
        self.figures["reward"] += rewards
        said = [f"log-probabilities differ by {self.figures['gap'][-1]:.1e}"]
        said += [f"reward {each:.2f}" for each in rewards]
        print(f"  step {state.global_step:2}: {', '.join(said)}", flush=True)


def train(flags: argparse.Namespace, output: str) -> Checks:
    problems = [problem for problem, _ in zip(task.problems(), range(400), strict=False)]
    prompts = [[{"role": "user", "content": each.question}] for each in problems]
    data = datasets.Dataset.from_dict({"prompt": prompts, "topic": [p.topic for p in problems]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    # The tokenizer's own template adds a system prompt, which triples the work.
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = {
        "vllm_server_base_url": flags.url,
        "max_steps": flags.steps,
        "learning_rate": flags.lr,
        "lr_scheduler_type": "constant",
        "num_generations": task.GROUP,
        "per_device_train_batch_size": task.GROUP * len(task.TOPICS),
        "max_completion_length": task.NEW_TOKENS,
        "use_cpu": flags.device == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if flags.kind == "GRPOTrainer":
        config = trl.GRPOConfig(
            output,
            use_vllm=True,
            vllm_mode="server",
            shuffle_dataset=False,
            model_init_kwargs={"dtype": "float32"},
            **settings,
        )
        trainer: Any = GRPOTrainer(flags.model, reward, config, data, processing_class=tokenizer)
    else:
        config = trl.AsyncGRPOConfig(
            output,
            dtype="float32",
            max_concurrent_rollouts=32,
            max_staleness=2,
            token_budget=640,
            **settings,
        )
        trainer = AsyncGRPOTrainer(flags.model, reward, config, data, processing_class=tokenizer)
    checks = Checks(flags.url, flags.model)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(checks)
    trainer.train()
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kind", "model", "url", "device"):
        parser.add_argument(name)
    parser.add_argument("steps", type=int)
    parser.add_argument("lr", type=float)
    parser.add_argument("figures", type=Path)
    flags = parser.parse_args()
    if flags.device == "cpu":
        import trl_on_cpu

        trl_on_cpu.install()
    with tempfile.TemporaryDirectory() as output:
        flags.figures.write_text(json.dumps(train(flags, output).figures))


if __name__ == "__main__":
    main()
