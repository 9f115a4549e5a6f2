"""Reads the files of a Hugging Face model."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from weightwire import CheckpointError, CheckpointTensor, UsageError


def config_of(option: str, given: object) -> dict[str, Any]:
    """`given` is a config.json, its folder, a dict, or an object with `to_dict`."""
    if isinstance(given, str | os.PathLike):
        file = Path(given) / "config.json" if Path(given).is_dir() else Path(given)
        try:
            given = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"cannot read {file}, for `{option}`: {error}; give a local folder or config.json"
            ) from None
    if hasattr(given, "to_dict"):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        raise UsageError(f"`{option}` is a {type(given).__name__}; give a path, a config or a dict")
    return dict(given)


def read_tensor(stored: CheckpointTensor) -> torch.Tensor:
    dtype = getattr(torch, stored.dtype, torch.uint8)
    data = bytearray(math.prod(stored.shape) * dtype.itemsize)
    with stored.file.open("rb") as file:
        file.seek(stored.offset)
        if file.readinto(data) != len(data):
            raise CheckpointError(f"{stored.file} changed while it was being read; try again")
    if not data:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(stored.shape)
