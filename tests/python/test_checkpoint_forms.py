"""Checkpoints as the safetensors package and training frameworks write them."""

import json
import os
import struct

import pytest
import torch
from common import BUILD, eventually, refused, run
from models import assert_same
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightwire as ww

DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
DTYPES += " float4_e2m1fn_x2 complex64"


def serve(path, **options):
    return ww.CheckpointPublisher("127.0.0.1:0", path, **options)


def round_trip(path, out, **options):
    with serve(path, **options) as publisher:
        return ww.save_checkpoint(publisher.address, out).file


def write(folder, value, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"w": torch.tensor([value])}, folder / name)


def served_value(publisher, tmp_path):
    return load_file(ww.save_checkpoint(publisher.address, tmp_path / ".out").file)["w"].item()


def test_every_dtype_that_torch_writes_comes_back(tmp_path):
    tensors = {}
    for name in DTYPES.split():
        dtype = getattr(torch, name)
        bits = torch.randint(2 if name == "bool" else 60, (2, 3, 8 * dtype.itemsize))
        tensors[name] = bits.to(torch.uint8).view(dtype)
    save_file(tensors, tmp_path / "model.safetensors")
    found = load_file(round_trip(tmp_path, tmp_path / "out", allow_unscaled_fp8=True))
    assert_same(found, tensors)
    assert {name: each.dtype for name, each in found.items()} == {
        each.name: getattr(torch, each.dtype) for each in ww.list_checkpoint_tensors(tmp_path)
    }


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2"])
def test_six_bit_values_come_back(dtype, tmp_path):
    def write_rows(shape):
        header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, 12]}})
        data = struct.pack("<Q", len(header)) + header.encode() + bytes(range(12))
        (tmp_path / "model.safetensors").write_bytes(data)

    write_rows([2, 8])
    file = round_trip(tmp_path, tmp_path / "out")
    with safe_open(file, "pt") as saved:
        assert (saved.get_slice("w").get_dtype(), saved.get_slice("w").get_shape()) == (
            dtype,
            [2, 8],
        )
    assert file.read_bytes()[-12:] == bytes(range(12))
    write_rows([8, 2])
    refused(ww.CheckpointError, lambda: serve(tmp_path), "whole bytes")


def eight_bit(dtype, *shape):
    return torch.randint(120, shape, dtype=torch.uint8).view(getattr(torch, dtype))


FORMATS = {
    "ModelOpt's NVFP4": {
        "weight": eight_bit("uint8", 32, 16),
        "weight_scale": eight_bit("float8_e4m3fn", 32, 2),
        "weight_scale_2": torch.rand(()),
    },
    "compressed-tensors' NVFP4": {
        "weight_packed": eight_bit("uint8", 32, 16),
        "weight_scale": eight_bit("float8_e4m3fn", 32, 2),
        "weight_global_scale": torch.rand(1),
    },
    "DeepSeek-V4": {"weight": eight_bit("float8_e4m3fn", 8, 8), "scale": torch.rand(1, 1)},
    "GPT-OSS": {
        "w_blocks": eight_bit("uint8", 2, 4, 2, 16),
        "w_scales": eight_bit("uint8", 2, 4, 2),
    },
    "bitsandbytes": {
        "weight": torch.tensor([[torch.nan], [0.1]]),
        "weight.absmax": torch.rand(1),
        "weight.quant_map": torch.rand(16),
    },
}


@pytest.mark.parametrize("kind", FORMATS)
def test_quantised_formats_are_never_cast(kind, tmp_path):
    tensors = {f"proj.{name}": tensor for name, tensor in FORMATS[kind].items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(load_file(round_trip(tmp_path, tmp_path / "out", serve_as="bfloat16")), tensors)
    if kind != "bitsandbytes":
        with serve(tmp_path) as publisher, ww.Subscriber(publisher.address) as subscriber:
            subscriber.add(*next(iter(tensors.items())))
            refused(ww.LayoutError, subscriber.start, "without its scales")


def test_more_tensors_can_be_kept_in_float32(tmp_path):
    save_file(
        {"a.A_log": torch.ones(1), "b": torch.ones(1), "c": torch.ones(1)},
        tmp_path / "x.safetensors",
    )
    file = round_trip(tmp_path, tmp_path / "out", serve_as="float16", keep_float32="b")
    assert [name for name, each in load_file(file).items() if each.dtype == torch.float16] == ["c"]
    done = run(BUILD / "weightwire", "publish", "--keep-float32", "typo", tmp_path)
    assert done.returncode and "'typo', which matches no tensor" in done.stderr


@pytest.mark.parametrize(
    "layout",
    [
        "global_step_{}/actor/huggingface",
        "weights/step_{}",
        "global_step{}_hf",
        "step_{}/policy/weights/model/consolidated",
    ],
)
def test_run_folders_are_served_and_watched(layout, tmp_path):
    for step in (9, 10):
        write(tmp_path / layout.format(step), step)
        if "actor" in layout:
            write(tmp_path / layout.format(step).replace("actor", "critic"), -1)
    with serve(tmp_path / layout.format(9)) as publisher:
        assert (publisher.ticket.step, served_value(publisher, tmp_path)) == (9, 9)
    with serve(tmp_path, watch=True, settle_time=0.01) as publisher:
        assert (publisher.ticket.step, served_value(publisher, tmp_path)) == (10, 10)
        write(tmp_path / layout.format(11), 11)
        eventually(publisher.poll)
        publisher.ticket.wait()
        assert (publisher.ticket.step, served_value(publisher, tmp_path)) == (11, 11)


def test_a_critic_is_never_taken_for_the_policy(tmp_path):
    write(tmp_path / "global_step_1/critic/huggingface", 1)
    refused(ww.CheckpointError, lambda: serve(tmp_path), "no .safetensors file")


def test_a_folder_that_is_saved_again_in_shards_serves_those(tmp_path, caplog):
    write(tmp_path, 1)
    os.utime(tmp_path / "model.safetensors", (1, 1))
    with serve(tmp_path, watch=True, settle_time=0.01) as publisher:
        write(tmp_path, 2, shard := "model-00001-of-00001.safetensors")
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {"w": shard}}))
        eventually(publisher.poll)
        publisher.ticket.wait()
        assert served_value(publisher, tmp_path) == 2
        eventually(lambda: "delete that file" in caplog.text)

        write(tmp_path, 3)
        eventually(publisher.poll)
        publisher.ticket.wait()
        assert served_value(publisher, tmp_path) == 3


def test_views_are_compared_with_a_checkpoint(tmp_path):
    saved = {name: torch.rand(6, 6) for name in ("right", "transposed", "shifted", "forgotten")}
    save_file(saved, tmp_path / "model.safetensors")
    with ww.Subscriber("127.0.0.1:1") as subscriber:
        subscriber.add("right", saved["right"][2:, 1:4].T.contiguous().half().T, (6, 6), (2, 1))
        subscriber.add("transposed", saved["transposed"].T)
        subscriber.add("shifted", saved["shifted"][:3], (6, 6), (3, 0))
        subscriber.add("unknown", torch.ones(1))
        expected = ww.Comparison(["shifted", "transposed"], ["forgotten"], ["unknown"])
        assert subscriber.compare_with_checkpoint(tmp_path) == expected
