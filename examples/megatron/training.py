"""Trains a Hugging Face architecture with Megatron-Core, as any Megatron program would."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

SEQUENCE = 16
#: Megatron pads a vocabulary so that tensor parallelism divides it.
_VOCABULARY_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    virtual_pipeline: int | None = None
    expert: int = 1
    expert_tensor: int = 1
    #: The distributed optimizer, with its gather overlapped with the next forward pass.
    distributed_optimizer: bool = True


def megatron_config(model: Any, layout: Layout, **more: Any) -> Any:
    """`model` is a Hugging Face config, and `more` has what is particular to its architecture."""
    kind = MLATransformerConfig if more.get("multi_latent_attention") else TransformerConfig
    settings = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": model.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",
        "use_cpu_initialization": True,
        "pipeline_dtype": more.get("params_dtype", torch.float32),
        "batch_p2p_comm": False,
        "sequence_parallel": layout.tensor > 1 and "num_moe_experts" in more,
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual_pipeline,
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": layout.expert_tensor,
    }
    return kind(**settings | more)


class Training:
    """Every rank makes one, and makes each call."""

    def __init__(self, model: Any, layout: Layout, lr: float, **architecture: Any) -> None:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.pipeline,
            layout.virtual_pipeline,
            expert_model_parallel_size=layout.expert,
            expert_tensor_parallel_size=layout.expert_tensor,
        )
        torch.manual_seed(0)
        if torch.cuda.is_available():
            model_parallel_cuda_manual_seed(0)
        self._layout, self._vocab_size = layout, model.vocab_size
        config = self._config = megatron_config(model, layout, **architecture)
        config.finalize_model_grads_func = finalize_model_grads
        sharing = {
            "use_distributed_optimizer": layout.distributed_optimizer,
            "overlap_param_gather": layout.distributed_optimizer,
        }
        stages = range(layout.virtual_pipeline) if layout.virtual_pipeline else [None]
        #: One for each stage of the virtual pipeline.
        self.chunks = [
            DistributedDataParallel(
                config, DistributedDataParallelConfig(**sharing), _stage(model, config, stage)
            )
            for stage in stages
        ]
        self._optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=lr, bf16=config.bf16, params_dtype=config.params_dtype, **sharing),
            self.chunks,
        )

    def step(self, tokens: torch.Tensor) -> float | None:
        """Learns to predict each next token. The last stage returns its loss."""
        for chunk in self.chunks:
            chunk.train()
            chunk.zero_grad_buffer()
        self._optimizer.zero_grad()
        results = self._run(tokens, train=True)
        self._optimizer.step()
        return float(sum(results) / len(results)) if results else None

    @torch.no_grad()
    def logits(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The last stage returns them."""
        for chunk in self.chunks:
            chunk.eval()
        results = self._run(tokens, train=False)
        return torch.cat(results)[..., : self._vocab_size] if results else None

    def _run(self, tokens: torch.Tensor, train: bool) -> list[torch.Tensor]:
        """`tokens` are this data-parallel copy's, one more in a row than the model sees."""
        tokens = tokens.to(torch.cuda.current_device())
        batches = tokens.chunk(self._layout.pipeline)
        size = len(batches[0])
        positions = torch.arange(SEQUENCE, device=tokens.device).expand(size, -1)
        mask = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device=tokens.device).triu(1)

        def summarise(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return output.mean(), (output.mean() if train else output).detach().clone()

        def forward(source: Iterator[torch.Tensor], chunk: Any) -> tuple[torch.Tensor, Any]:
            batch = next(source)
            if not train:
                return chunk(batch[:, :-1], positions, mask, runtime_gather_output=True), summarise
            labels = batch[:, 1:].contiguous()
            return chunk(batch[:, :-1], positions, mask, labels=labels), summarise

        return list(
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(batches) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=len(batches),
                seq_length=SEQUENCE,
                micro_batch_size=size,
                forward_only=not train,
            )
        )


def _stage(model: Any, config: Any, stage: int | None) -> Any:
    where = {"ignore_virtual": False, "vp_stage": stage}
    layers = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
    predictions = config.mtp_num_layers and get_gpt_mtp_block_spec(config, layers, False, stage)
    made = GPTModel(
        config,
        layers,
        -(-model.vocab_size // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(**where),
        post_process=parallel_state.is_pipeline_last_stage(**where),
        share_embeddings_and_output_weights=model.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=model.rope_parameters["rope_theta"],
        mtp_block_spec=predictions or None,
        vp_stage=stage,
    ).cuda()
    return Float16Module(config, made) if config.bf16 else made
