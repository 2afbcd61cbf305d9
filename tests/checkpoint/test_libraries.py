"""A run that another library has begun goes on in ours. Each test trains with the real package."""

import copy
import functools

import lion_pytorch
import prodigyopt
import pytest
import schedulefree
import timm.optim
import torch
import transformers
from bitsandbytes import optim as bnb
from torchao import optim as ao

import steepest
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.support import make_params, through_file

SHAPES = [(64, 128), (64, 4, 16), (7, 1), (5,)]
ADAMS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 1e-3}
EXACT, INT8, INT4 = 2e-4, 0.03, 0.3  # of the distance that the weights move
PRODIGY = {"d0": 1e-2, "weight_decay": 0.1, "use_bias_correction": True}
partial = functools.partial
RUNS = {
    "bitsandbytes": (partial(bnb.AdamW32bit, **ADAMS), steepest.AdamW, EXACT),
    "bitsandbytes, Adam": (partial(bnb.Adam32bit, **ADAMS), steepest.Adam, EXACT),
    "bitsandbytes, 8-bit": (partial(bnb.AdamW8bit, **ADAMS), steepest.AdamW8bit, INT8),
    "bitsandbytes, 8-bit Lion": (partial(bnb.Lion8bit, lr=0.01), steepest.Lion8bit, 0.15),
    "torchao, 8-bit": (partial(ao.AdamW8bit, **ADAMS), steepest.AdamW8bit, INT8),
    "torchao, 4-bit": (partial(ao.AdamW4bit, **ADAMS), steepest.AdamW4bit, INT4),
    "prodigyopt": (partial(prodigyopt.Prodigy, **PRODIGY), steepest.Prodigy, EXACT),
    "prodigyopt, sliced": (partial(prodigyopt.Prodigy, slice_p=11, **PRODIGY), steepest.Prodigy, EXACT),
    "schedulefree": (
        partial(schedulefree.AdamWScheduleFree, warmup_steps=6, **ADAMS),
        steepest.AdamWScheduleFree,
        EXACT,
    ),
    "lion-pytorch": (partial(lion_pytorch.Lion, lr=0.01, weight_decay=0.1), steepest.Lion, EXACT),
    "timm's Lion": (partial(timm.optim.Lion, lr=0.01), steepest.Lion, EXACT),
    "Adafactor": (transformers.Adafactor, steepest.Adafactor, EXACT),
    "Adafactor, as kohya's": (
        partial(transformers.Adafactor, lr=0.01, beta1=0.9, scale_parameter=False, relative_step=False),
        steepest.Adafactor,
        EXACT,
    ),
    "Lamb": (partial(timm.optim.Lamb, **ADAMS), steepest.LAMB, EXACT),
    "Lars": (partial(timm.optim.Lars, lr=9.0, momentum=0.9, dampening=0.2, weight_decay=0.1), steepest.LARS, EXACT),
}


@pytest.fixture(autouse=True)
def _torchao_compiles_nothing():
    with torch.compiler.set_stance("force_eager"):
        yield


def train(optimizer, params, steps):
    getattr(optimizer, "train", int)()
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = param.detach() - 1 + 0.3 * torch.randn(param.shape, generator=generator)
        optimizer.step()


def begun(make):
    params = make_params(shapes=SHAPES)
    params[-1].detach().zero_()  # of which prodigyopt keeps no copy
    train(theirs := make([{"params": params[:2]}, {"params": params[2:]}]), params, range(4))
    return params, theirs


@pytest.mark.parametrize(("name", "evaluates"), [*((name, False) for name in RUNS), ("schedulefree", True)])
def test_it_goes_on_to_the_same_weights(name, evaluates):
    make, cls, tolerance = RUNS[name]
    params, theirs = begun(make)
    if evaluates:
        theirs.eval()
    start, twins = copy.deepcopy(params), copy.deepcopy(params)
    ours = cls([{"params": twins[:2]}, {"params": twins[2:]}])
    ours.load_state_dict(through_file(theirs.state_dict()))
    ours.load_state_dict(through_file(ours.state_dict()))
    train(theirs, params, range(4, 8))
    train(ours, twins, range(4, 8))
    for found, expected, first in zip(twins, params, start, strict=True):
        assert (found - expected).norm() <= tolerance * (expected - first).norm()


def test_one_tensor_is_decoded_at_a_time():
    params = make_params(shapes=[(512, 512)] * 24)
    train(theirs := bnb.AdamW8bit(params), params, [0])
    ours, saved = steepest.AdamW8bit(params), theirs.state_dict()
    assert peak_bytes(lambda: ours.load_state_dict(saved)) < 4 * sum(map(torch.numel, params))


@pytest.mark.parametrize(
    ("make", "cls", "cause"),
    [
        (lion_pytorch.Lion, steepest.AdamW, "another algorithm: Lion, not AdamW"),
        (bnb.Lion8bit, steepest.AdamW8bit, "bitsandbytes' Lion, not AdamW"),
        (bnb.AdamW8bit, steepest.Lion8bit, "bitsandbytes' AdamW, not Lion"),
        (partial(bnb.SGD8bit, lr=0.1, momentum=0.9), steepest.Lion8bit, "bitsandbytes other than AdamW and Lion"),
        (bnb.AdEMAMix32bit, steepest.AdamW, "bitsandbytes other than AdamW and Lion"),
        (schedulefree.SGDScheduleFree, steepest.AdamWScheduleFree, "schedulefree other than"),
        (schedulefree.RAdamScheduleFree, steepest.AdamWScheduleFree, "schedulefree other than"),
        (prodigyopt.Prodigy, steepest.AdamW, "prodigyopt's Prodigy, not AdamW"),
        (timm.optim.Adafactor, steepest.Adafactor, "timm's Adafactor, not"),
        (partial(timm.optim.Lamb, trust_clip=True), steepest.LAMB, "trust_clip=True, which steepest lacks"),
        (timm.optim.MADGRAD, steepest.Lion, r"one with the settings .* and the state .*grad_sum_sq"),
    ],
)
def test_anything_else_is_refused_with_its_cause(make, cls, cause):
    params, theirs = begun(make)
    train(ours := cls([{"params": params[:2]}, {"params": params[2:]}]), params, [0])
    before = snapshot(ours)
    with pytest.raises(ValueError, match=cause):
        ours.load_state_dict(theirs.state_dict())
    assert_identical(snapshot(ours), before)


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9, "wrappers": ["lookahead"], "state_dtype": "int8"}], ids=str)
def test_a_checkpoint_has_float64_only_where_a_value_needs_it(options):
    train(optimizer := steepest.AdamW(params := make_params(shapes=SHAPES), **options), params, range(3))
    optimizer.state[params[0]]["step"].fill_(2**24 + 1)
    first, *others = (saved := through_file(optimizer.state_dict()))["state"].values()
    assert first["step"].item() == 2**24 + 1
    wide = {key for state in others for key, value in state.items() if value.dtype == torch.float64}
    assert wide <= ({"ema_share"} if torch.__version__ < "2.10" else set())
    before = snapshot(optimizer)
    optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
