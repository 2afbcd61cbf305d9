import io
import math
import pickle

import pytest
import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR

import steepest
from steepest.schedules import warmup_cosine, warmup_linear, warmup_stable_decay
from tests.support import make_params

every_schedule = pytest.mark.parametrize("make", [warmup_linear, warmup_cosine, warmup_stable_decay])


@pytest.mark.parametrize(("warmup", "total"), [(0, 10), (3, 10), (10, 10), (0, 1), (1, 1)])
def test_linear_equals_transformers(warmup, total):
    (peer,) = transformers.get_linear_schedule_with_warmup(torch.optim.SGD(make_params()), warmup, total).lr_lambdas
    assert list(map(warmup_linear(warmup, total), range(25))) == list(map(peer, range(25)))


def test_cosine_follows_half_a_period():
    expected = [0, 0.5, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4, 0]
    assert list(map(warmup_cosine(2, 6), range(7))) == pytest.approx(expected)


def test_stable_decay_holds_then_falls():
    assert list(map(warmup_stable_decay(2, 12), range(13))) == [0, 0.5, *[1] * 9, 0.5, 0]
    assert list(map(warmup_stable_decay(0, 6, decay_steps=4), range(7))) == [1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert list(map(warmup_stable_decay(0, 3, decay_steps=0), range(4))) == [1, 1, 1, 0]


@every_schedule
def test_edges_are_defined(make):
    assert make(0, 10)(0) == 1
    assert list(map(make(4, 4), range(6))) == [0, 0.25, 0.5, 0.75, 0, 0]
    assert not any(map(make(2, 10), range(10, 40)))


@every_schedule
def test_schedule_and_scheduler_can_be_saved(make):
    assert pickle.loads(pickle.dumps(make(4, 10)))(1) == 0.25
    scheduler = LambdaLR(steepest.SGD(make_params()), make(4, 10))
    torch.save(scheduler.state_dict(), file := io.BytesIO())
    scheduler.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@every_schedule
@pytest.mark.parametrize(
    ("warmup", "total", "message"),
    [(-1, 10, "warmup_steps"), (100, 10, "warmup_steps"), (0.1, 10, "not a fraction"), (0, 0, "total_steps")],
)
def test_bad_lengths_are_errors(make, warmup, total, message):
    with pytest.raises(ValueError, match=message):
        make(warmup, total)


def test_decay_cannot_overlap_the_warmup():
    with pytest.raises(ValueError, match="decay_steps"):
        warmup_stable_decay(5, 10, decay_steps=6)
