"""TRL's GRPOTrainer and then its AsyncGRPOTrainer train against one `vllm serve`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import options
import report
from processes import free_port
from server import Server


def run_trainer(kind: str, flags: argparse.Namespace, server: Server) -> dict[str, bool]:
    print(kind, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "figures.json"
        url = f"http://127.0.0.1:{server.port}"
        arguments = kind, flags.model, url, flags.device, flags.steps, flags.lr, file
        command = [sys.executable, Path(__file__).with_name("grpo.py"), *arguments]
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        if subprocess.run([str(word) for word in command], env=environment).returncode:
            return {f"{kind} runs to its end": False}
        figures = json.loads(file.read_text())
    third = max(len(figures["reward"]) // 3, 1)
    first, last = fmean(figures["reward"][:third]), fmean(figures["reward"][-third:])
    # On a GPU the server computes in bfloat16, and the check in float32.
    gap, tolerance = max(figures["gap"]), 1e-3 if flags.device == "cpu" else 0.3
    return {
        f"{kind} learns: its reward goes from {first:.2f} to {last:.2f}": (
            last > first or flags.allow_flat_reward
        ),
        f"at each step, vLLM's log-probabilities are within {gap:.1e} of {kind}'s": gap < tolerance,
    }


def main() -> int:
    parser = argparse.ArgumentParser("./run example trl", description=__doc__)
    parser.add_argument("--model", help=f"a name or a folder (default: {options.MODELS[0]})")
    parser.add_argument("--steps", type=options.count, default=6, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=4e-6, help="AdamW's (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    parser.add_argument(
        "--allow-flat-reward", action="store_true", help="for a model or a run too small to learn"
    )
    flags = parser.parse_args()
    flags.device, flags.model = flags.device or options.best_device(), options.fetch(flags.model)
    log = Path("build/trl-example.log")
    log.parent.mkdir(exist_ok=True)
    print(f"starting vLLM, whose log is {log}", flush=True)
    how = "--additional-config.weightwire.before_trainer=hold", "--logprobs-mode=processed_logprobs"
    address = f"127.0.0.1:{free_port()}"
    with Server(flags.model, address, flags.device, log, *how, dev_mode=False) as server:
        server.wait_until_up()
        checks = {"vLLM opens its port before there is a trainer": server.version() == "none"}
        for kind in ("GRPOTrainer", "AsyncGRPOTrainer"):
            checks |= run_trainer(kind, flags, server)
        checks["no request was prefilled twice"] = server.metric("num_preemptions_total") == 0
    return report.verdict(checks)


if __name__ == "__main__":
    sys.exit(main())
