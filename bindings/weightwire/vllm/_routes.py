"""Two routes that trainers read, and that vLLM itself has only in its dev mode."""

import functools
from typing import Any

from weightwire.vllm import BACKEND

#: What TRL asks of the model's config. vLLM's own route gives all of it, and the environment too.
_MODEL_FIELDS = ("logprobs_mode", "return_sampling_mask", "max_model_len")


def hook_server() -> None:
    """vLLM's endpoint plug-ins are loaded only if VLLM_PLUGINS lists them, so this is none."""
    from vllm import envs
    from vllm.entrypoints import serve

    plain = getattr(serve, "register_vllm_serve_api_routers", None)
    if plain is None:
        return

    @functools.wraps(plain)
    def register(app: Any, *args: object, **kwargs: object) -> None:
        plain(app, *args, **kwargs)
        given = getattr(getattr(app.state, "args", None), "weight_transfer_config", None)
        if getattr(given, "backend", None) == BACKEND and not envs.VLLM_SERVER_DEV_MODE:
            _add_routes(app)

    serve.register_vllm_serve_api_routers = register


def _add_routes(app: Any) -> None:
    @app.get("/weight_info")
    async def weight_info() -> dict[str, str]:
        return {"weight_version": await app.state.engine_client.get_weight_version()}

    @app.get("/server_info")
    async def server_info() -> dict[str, Any]:
        config = app.state.vllm_config
        model = {name: getattr(config.model_config, name, None) for name in _MODEL_FIELDS}
        address = config.additional_config.get(BACKEND, {}).get("address")
        return {
            "vllm_config": {
                "model_config": model | {"dtype": str(config.model_config.dtype)},
                "weight_transfer_config": {"backend": BACKEND},
                "additional_config": {BACKEND: {"address": address}} if address else {},
            }
        }
