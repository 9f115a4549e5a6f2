"""A first load, a training step and an update, between two modules."""

import torch
from common import LONG
from models import nudge
from safetensors.torch import load_file

import weightwire as ww
from weightwire.torch import Publisher, Subscriber


@torch.no_grad()
def train(model, seed=1):
    """It also moves the buffers that training moves, such as a router's bias."""
    nudge(model, seed)
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "_biases")) and buffer.is_floating_point():
            buffer.add_(torch.rand_like(buffer))


def follow(trainer, engine, subscribing=None, save_to=None, **publishing):
    """Returns what is published, if it is given a folder for that."""
    with Publisher(trainer, **publishing) as publisher:
        publisher.publish(0).wait(timeout=LONG)
        with Subscriber(engine, publisher.address, **subscribing or {}) as subscriber:
            subscriber.sync(LONG)
            train(trainer)
            publisher.publish(1).wait(timeout=LONG)
            subscriber.sync(LONG, at_least=1)
        return save_to and load_file(ww.save_checkpoint(publisher.address, save_to).file)


@torch.no_grad()
def assert_same_logits(engine, trainer, tolerance=1e-4):
    ids = torch.arange(3, 23)[None]
    found, expected = (each.eval()(input_ids=ids).logits.float() for each in (engine, trainer))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
