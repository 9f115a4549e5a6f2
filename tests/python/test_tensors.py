"""What counts as a tensor, and what is refused."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
from common import deliver, refused, stage

import weightwire as ww


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class Copying(Foreign):
    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(max_version=(1, 0), copy=True)


KINDS = {
    "numpy": lambda array: array,
    "torch": torch.from_numpy,
    "dlpack": Foreign,
    "legacy": lambda array: Legacy(torch.from_numpy(array)),
}


@pytest.mark.parametrize("sends", KINDS)
@pytest.mark.parametrize("takes", KINDS)
def test_strided_views_go_in_with_no_copy(pair, sends, takes):
    trainer = np.arange(50 * 90, dtype=np.float32).reshape(50, 90)
    engine = np.full((80, 45), -1, np.float32)
    source, target = trainer[3:43, 5:65:2], engine[10:70:2, 2:42].T
    publisher, subscriber = pair({"w": KINDS[sends](source)}, {"w": KINDS[takes](target)})
    trainer *= 3
    deliver(publisher, subscriber, 1)
    expected = np.full_like(engine, -1)
    expected[10:70:2, 2:42] = source.T
    assert np.array_equal(engine, expected)


def test_negative_strides_and_read_only_sources_are_read(pair):
    source, target = (
        np.arange(60, dtype=np.int16).reshape(6, 10)[::-1, ::-2],
        np.zeros((6, 5), np.int16),
    )
    source.flags.writeable = False
    pair({"w": source}, {"w": target})
    assert np.array_equal(target, source)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign])
def test_every_dtype_keeps_its_name_and_bits(pair, wrap):
    dtypes = {name: getattr(torch, name) for name, _ in ww._core.DTYPES if "float6" not in name}
    names = list(dtypes)
    ones = {
        name: torch.ones(3, 5 * each.itemsize, dtype=torch.uint8) for name, each in dtypes.items()
    }
    sources = {name: ones[name].view(dtypes[name]) for name in names}
    targets = {
        name: torch.zeros(3, 5 * t.element_size(), dtype=torch.uint8) for name, t in sources.items()
    }
    publisher, _ = pair(
        {name: wrap(tensor) for name, tensor in sources.items()},
        {name: wrap(tensor.view(sources[name].dtype)) for name, tensor in targets.items()},
        allow_unscaled_fp8=True,
    )
    assert {each.name: each.dtype for each in ww.query_tensors(publisher.address)} == {
        n: n for n in names
    }
    assert all(torch.equal(targets[name], sources[name].view(torch.uint8)) for name in names)


def test_fp8_comes_with_its_scales(pair):
    weight = torch.nn.Parameter(torch.randn(4, 64))
    engine = {"w": torch.zeros(4, 64, dtype=torch.float8_e4m3fn), "w_scale": torch.zeros(4, 1)}
    pair({"w": weight}, engine, served={"serve_as": torch.float8_e4m3fn, "scaling": "channel"})
    scales = weight.detach().abs().amax(1, keepdim=True) / 448
    assert torch.equal(engine["w_scale"], scales)
    assert torch.equal(engine["w"].float(), (weight / scales).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_kept_until_close(kind):
    array = np.zeros(10, np.float32)
    alive = weakref.ref(array)
    publisher = ww.Publisher()
    publisher.add("w", KINDS[kind](array))
    del array
    gc.collect()
    assert alive() is not None
    publisher.close()
    gc.collect()
    assert alive() is None


def read_only():
    return np.frombuffer(bytes(16), np.float32)


def freed():
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make, reason",
    [
        (read_only, "read-only"),
        (lambda: Foreign(read_only()), "read-only"),
        (lambda: Copying(np.zeros(4)), "a copy"),
        (lambda: torch.zeros(4, device="meta"), "meta"),
        (lambda: torch.eye(4).to_sparse(), "sparse"),
        (lambda: torch.zeros(4, dtype=torch.complex128), "complex128"),
        (lambda: torch.zeros(4)._neg_view(), "does not hold its values"),
        (freed, "freed"),
        (lambda: np.zeros(4, ">f4"), "byte order"),
        (lambda: np.array([None]), "no numbers"),
        (lambda: np.zeros(4, "i1,f4")["f1"], "strides"),
        (lambda: [1.0, 2.0], "a list is no tensor"),
        (lambda: np.float32(1), "no tensor"),
        (lambda: None, "no tensor"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(make, reason):
    with ww.Subscriber("127.0.0.1:1") as subscriber:
        refused(
            ww.LayoutError, lambda: subscriber.add("bad.weight", make()), "'bad.weight'", reason
        )
        subscriber.add("bad.weight", np.zeros(4))


def test_a_tensor_on_another_device_is_refused_by_name():
    class Relabelled(Foreign):
        def __init__(self, device_type):
            super().__init__(np.zeros(4))
            self.device_type = device_type

        def __dlpack__(self, **options):
            capsule = self.tensor.__dlpack__()
            address = ww._dlpack._contents(capsule, b"dltensor")
            ctypes.c_int32.from_address(address + 8).value = self.device_type
            return capsule

    with ww.Publisher() as publisher:
        publisher.add("first", np.zeros(4))
        refused(ww.LayoutError, lambda: publisher.add("w", Relabelled(2)), "'w'", "cuda:0", "cpu")
        refused(ww.LayoutError, lambda: publisher.add("w", Relabelled(10)), "'w'", "device type 10")


def test_moved_storage_is_noticed_on_both_sides_and_followed(pair):
    weight, fused = torch.nn.Parameter(torch.ones(8)), torch.zeros(16)
    publisher, subscriber = pair({"w": weight}, {"w": fused[8:]})
    weight.data = torch.full((8,), 2.0)
    refused(ww.LayoutError, lambda: publisher.publish(1), "'w'", "rebind()")
    publisher.rebind()
    stage(publisher, 1)
    subscriber.wait_ready(30)
    fused.data = fused.clone()
    refused(ww.LayoutError, subscriber.install, "'w'", "rebind()")
    subscriber.rebind()
    assert subscriber.install().version.step == 1
    assert fused.tolist() == [0] * 8 + [2] * 8


def test_resume_follows_storage_that_was_freed_in_sleep(pair):
    trainer, engine = torch.randn(100_000), torch.zeros(100_000)
    _, subscriber = pair({"w": trainer}, {"w": engine})
    subscriber.suspend()
    engine.untyped_storage().resize_(0)
    refused(ww.LayoutError, subscriber.resume, "'w'", "freed")
    squatter = torch.zeros(100_000)
    engine.untyped_storage().resize_(400_000)
    subscriber.resume()
    subscriber.sync()
    assert torch.equal(engine, trainer) and not squatter.any()
