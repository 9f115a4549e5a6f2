"""TRL's real trainers against `vllm serve`, with no dev mode. Log-probabilities are the oracle."""

import contextlib

import peft
import pytest
import tiny_run
import transformers
import trl
import trl_on_cpu
from common import refused
from processes import free_port
from server import Server
from trl.generation import vllm_generation

import weightwire as ww
from weightwire.trl import AsyncGRPOTrainer, GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore")

trl_on_cpu.install()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_run.save_model(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = (
        "--additional-config.weightwire.before_trainer=hold",
        "--logprobs-mode=processed_logprobs",
    )
    log = tmp_path_factory.mktemp("server") / "log"
    with Server(model, f"127.0.0.1:{free_port()}", "cpu", log, *flags, dev_mode=False) as started:
        started.wait_until_up()
        yield started


class Gaps(transformers.TrainerCallback):
    def __init__(self, server, folder):
        self.server, self.folder, self.by_step = server, folder, {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.by_step[state.global_step] = tiny_run.gap_to(self.server, model, self.folder)


@contextlib.contextmanager
def trainer_of(kind, server, model, output, settings=None, **arguments):
    settings = {
        "vllm_server_base_url": f"http://127.0.0.1:{server.port}",
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 4,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
    } | (settings or {})
    if kind is GRPOTrainer:
        config = trl.GRPOConfig(output, **{"use_vllm": True, "vllm_mode": "server"} | settings)
    else:
        more = {"dtype": "float32", "token_budget": 64, "max_concurrent_rollouts": 8}
        config = trl.AsyncGRPOConfig(output, **more | settings)
    trainer = kind(model, tiny_run.reward, config, tiny_run.DATA, **arguments)
    trainer.add_callback(gaps := Gaps(server, model))
    try:
        yield trainer, gaps.by_step
    finally:
        if trainer.publisher:
            trainer.publisher.close()


def assert_followed(server, model, trainer, gaps, steps):
    assert list(gaps) == steps and max(gaps.values()) < 1e-4
    assert ww.Version.parse(server.version()).step == 4
    assert tiny_run.gap_to(server, trainer.model, model) < 1e-4
    untrained = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert tiny_run.gap_to(server, untrained, model) > 0.01


@pytest.mark.parametrize("kind", [GRPOTrainer, AsyncGRPOTrainer])
def test_the_server_has_each_steps_weights_also_after_a_resume(kind, server, model, tmp_path):
    with trainer_of(kind, server, model, tmp_path) as (trainer, gaps):
        trainer.train()
        assert_followed(server, model, trainer, gaps, [0, 1, 2, 3])
    before = ww.Version.parse(server.version())
    with trainer_of(kind, server, model, tmp_path) as (trainer, gaps):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert_followed(server, model, trainer, gaps, [2, 3])
        if kind is GRPOTrainer:  # the other's rollout worker runs once
            gaps.clear()
            trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
            assert_followed(server, model, trainer, gaps, [2, 3])
    assert ww.Version.parse(server.version()).epoch != before.epoch


@pytest.mark.parametrize("kind", [GRPOTrainer, AsyncGRPOTrainer])
def test_lora_is_merged(kind, server, model, tmp_path):
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    # With another temperature, TRL asks the server how it makes its log-probabilities.
    with trainer_of(kind, server, model, tmp_path, {"temperature": 0.9}, peft_config=lora) as (
        trainer,
        gaps,
    ):
        trainer.train()
        assert_followed(server, model, trainer, gaps, [0, 1, 2, 3])


def test_a_server_that_follows_another_address_is_noticed(server, model, tmp_path):
    options = {"address": "127.0.0.1:0", "timeout": 2}
    with trainer_of(GRPOTrainer, server, model, tmp_path, weightwire=options) as (trainer, gaps):
        refused(ww.TimeoutError, trainer.train, "and not step 0")
        assert not gaps


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        (GRPOTrainer, vllm_generation.VLLMGeneration, "sync_weights"),
        (GRPOTrainer, vllm_generation.VLLMClient, "init_communicator"),
        (AsyncGRPOTrainer, trl.AsyncGRPOTrainer, "_sync_weight_merged"),
    ],
)
def test_a_hook_that_has_gone_fails_at_the_start(kind, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    refused(ww.UsageError, lambda: kind("model"), name, trl.__version__)


def test_so_does_one_that_is_no_longer_called(monkeypatch):
    monkeypatch.setattr(trl.AsyncGRPOTrainer, "_sync_weight", lambda self: None)
    refused(ww.UsageError, lambda: AsyncGRPOTrainer("model"), "_sync_weight_merged")


def test_a_trainer_that_would_not_use_the_server_is_refused(server, model, tmp_path):
    making = trainer_of(GRPOTrainer, server, model, tmp_path, {"use_vllm": False})
    refused(ww.UsageError, making.__enter__, "use_vllm=True")
