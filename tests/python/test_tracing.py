"""The tracing of weight loaders. Running the loader is the oracle."""

import pytest
import torch

from weightwire.torch._tracing import Recorder, box_of

SHAPE = (24, 10)
COPIES = {
    "whole": lambda w: w,
    "a shard": lambda w: w.narrow(0, 6, 12).narrow(1, 5, 5),
    "transposed": lambda w: w.t().contiguous()[2:7],
    "one row": lambda w: w[5],
    "one element": lambda w: w[3, 4],
    "every other row": lambda w: w[1::2],
    "flat, across rows": lambda w: w.view(-1)[13:147],
    "heads regrouped": lambda w: w.view(4, 3, 2, 10).transpose(0, 1).reshape(24, 10)[4:20],
    "stacked": lambda w: w.unsqueeze(0).chunk(2, 1)[1],
    "repeated": lambda w: w[:2].expand(3, 2, 10),
    "joined": lambda w: torch.cat([w[12:], w[:0], w[:12]])[5:20],
    "stacked and joined": lambda w: torch.cat([torch.stack(w.chunk(4)), w.view(4, 6, 10)], -1).mT,
    "widened": lambda w: w.double().float()[3:],
}
COMPUTED = {
    "plus one": lambda w: w + 1,
    "in place": lambda w: w.neg_(),
    "in place, on a copy": lambda w: w.clone().neg_(),
    "joined to what is computed": lambda w: torch.cat([w[12:], -w[:12]]),
    "joined to constants": lambda w: torch.cat([w[12:], torch.ones(12, 10, device=w.device)]),
    "joined, and then changed": lambda w: torch.cat([w[12:], w[:12]]).neg_(),
}


def record(load, target):
    with Recorder([target]) as recorder:
        load(recorder.placeholder("w", SHAPE, torch.float32))
    return recorder


@pytest.mark.parametrize("kind", COPIES)
def test_the_pieces_do_what_the_loader_does(kind):
    values = torch.arange(240.0).view(SHAPE)
    expected = COPIES[kind](values)
    target = torch.zeros(2, *expected.shape)
    recorder = record(lambda w: target[1].copy_(COPIES[kind](w)), target)
    assert not recorder.computed and not target.any()
    for piece in recorder.pieces:
        piece.place.copy_(box_of(values, piece.offset, piece.place.shape))
    assert torch.equal(target[1], expected) and not target[0].any()


@pytest.mark.parametrize("kind", COMPUTED)
def test_anything_else_is_no_view(kind):
    target = torch.zeros(SHAPE)
    recorder = record(lambda w: target.copy_(COMPUTED[kind](w)), target)
    assert (recorder.computed, recorder.pieces) == ({"w"}, [])


def test_neither_is_a_copy_that_is_changed_afterwards():
    target = torch.zeros(SHAPE)
    recorder = record(lambda w: target.copy_(w).copy_(-target.exp()), target)
    assert (recorder.computed, recorder.pieces) == ({"w"}, []) and not target.any()
