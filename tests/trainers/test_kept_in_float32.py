"""Checks the table of src/checkpoint/roles.cc against every language model of transformers."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import configuration_auto, modeling_auto

import weightwire as ww

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def keeps_some(kind):
    folder = Path(transformers.__file__).with_name("models")
    files = (folder / configuration_auto.model_type_to_module_name(kind)).glob("modeling_*.py")
    pattern = r'_keep_in_fp32_modules\w* = \[\s*"|nn\.(Parameter|Linear|Buffer)\(.*float32'
    return any(re.search(pattern, file.read_text()) for file in files)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", list(filter(keeps_some, CLASSES)))
def test_what_transformers_loads_as_float32_is_served_so(kind, dtype, tmp_path):
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(kind)
            model = getattr(transformers, CLASSES[kind])._from_config(config, dtype=dtype)
    except (TypeError, AssertionError) as error:
        pytest.skip(f"its default config makes no model: {error}")
    patterns = [each.replace("*", ".*") for each in model._get_dtype_plan(dtype)]
    kept = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if tensor.dtype == torch.float32 or any(re.search(each, name) for each in patterns)
    }
    names = {*revert_weight_conversion(model, kept)}
    tensors = {name: torch.ones(1) for name in (*names, "plain.weight")}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "limit": float("inf")}))
    with ww.CheckpointPublisher("127.0.0.1:0", tmp_path, serve_as=dtype) as publisher:
        cast = [
            each.name for each in ww.query_tensors(publisher.address) if each.dtype != "float32"
        ]
    assert cast == ["plain.weight"], cast
