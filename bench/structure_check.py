"""What it costs a publish to look for replaced modules: `./run python bench/structure_check.py`.

The model has 20,000 tensors, each in a module of its own, and they are small, so that the check has
a large share. It is timed inside real calls, and so finds the caches as cold as a trainer would.
"""

import json
import statistics
import time
from typing import Any

import torch

import weightwire.torch

LAYERS, EXPERTS, STEPS = 50, 100, 21


def model(width: int) -> torch.nn.Module:
    def expert() -> torch.nn.Module:
        linears = (torch.nn.Linear(width, width, False, dtype=torch.bfloat16) for _ in range(4))
        return torch.nn.Sequential(*linears)

    layers = (torch.nn.ModuleList(expert() for _ in range(EXPERTS)) for _ in range(LAYERS))
    return torch.nn.ModuleList(layers).requires_grad_(False)


def measure(width: int) -> dict[str, float]:
    trainer = model(width)
    checks: list[float] = []
    publishes = []
    with weightwire.torch.Publisher(trainer) as publisher:
        check = publisher._inventory.refresh

        def timed(*arguments: Any) -> None:
            began = time.perf_counter()
            check(*arguments)
            checks.append(time.perf_counter() - began)

        vars(publisher._inventory)["refresh"] = timed
        for step in range(STEPS):
            for parameter in trainer.parameters():
                parameter.view(-1)[step::100].neg_()
            began = time.perf_counter()
            ticket = publisher.publish(step)
            publishes.append(time.perf_counter() - began)
            ticket.wait()
    shares = (own / (total - own) for own, total in zip(checks, publishes, strict=True))
    return {
        "MiB": sum(each.nbytes for each in trainer.parameters()) / 2**20,
        "publish_ms": 1e3 * statistics.median(publishes),
        "check_ms": 1e3 * statistics.median(checks),
        "percent_added": 100 * statistics.median(shares),
    }


def main() -> None:
    for width in (16, 64, 160):
        print(json.dumps({name: round(value, 2) for name, value in measure(width).items()}))


if __name__ == "__main__":
    main()
