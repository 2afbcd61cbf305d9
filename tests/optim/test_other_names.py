"""Names and arguments as people type them for other libraries and trainers."""

import ast
import inspect
import pickle
import pkgutil

import pytest
import torch
from bitsandbytes import optim as bnb
from torchao import optim as ao

import steepest
from tests.compact import assert_identical, snapshot
from tests.support import make_params, train

INT8, INT4 = torch.int8, torch.int4


def stepped(make, **options):
    train(optimizer := make(make_params(dtype=torch.bfloat16, shapes=[(64, 64), (3,)]), **options), range(2))
    return optimizer


@pytest.mark.parametrize(
    ("theirs", "plain", "state_dtype"),
    [
        (bnb.AdamW8bit, "AdamW", INT8),
        (bnb.Adam8bit, "Adam", INT8),
        (bnb.Lion8bit, "Lion", INT8),
        (ao.AdamW8bit, "AdamW", INT8),
        (ao.Adam8bit, "Adam", INT8),
        (ao.AdamW4bit, "AdamW", INT4),
    ],
)
def test_a_quantized_class_is_the_plain_one_and_takes_every_default_of_its_namesake(theirs, plain, state_dtype):
    defaults = {name: x.default for name, x in inspect.signature(theirs).parameters.items() if name != "params"}
    cls, rounding = (
        getattr(steepest, theirs.__name__),
        "nearest" if "bf16_stochastic_round" in defaults else "stochastic",
    )
    ours = stepped(cls, **defaults)
    assert_identical(
        snapshot(ours), snapshot(stepped(getattr(steepest, plain), state_dtype=state_dtype, rounding=rounding))
    )
    assert type(pickle.loads(pickle.dumps(ours))) is cls
    assert "betas" in inspect.signature(cls).parameters


@pytest.mark.parametrize(
    ("name", "cls", "settings"),
    [
        ("adamw_torch_fused", "AdamW", {"state_dtype": None}),
        ("adamw_8bit", "AdamW8bit", {"state_dtype": INT8}),
        ("adamw_bnb_8bit", "AdamW8bit", {"state_dtype": INT8}),
        (" AdamW8Bit ", "AdamW8bit", {"state_dtype": INT8}),
        ("adamw_torch_4bit", "AdamW4bit", {"state_dtype": INT4}),
        ("ao_adamw_4bit", "AdamW4bit", {"state_dtype": INT4}),
        ("lion_32bit", "Lion", {"state_dtype": torch.float32}),
        ("lion_pytorch", "Lion", {}),
        ("ademamix_8bit", "AdEMAMix", {"state_dtype": INT8}),
        ("rmsprop_bnb_8bit", "RMSprop", {"state_dtype": INT8}),
        ("schedule_free_adamw", "ScheduleFreeAdamW", {}),
        ("stable_adamw", "StableAdamW", {}),
        ("came_pytorch", "CAME", {}),
        ("adopt_adamw", "ADOPT", {"decoupled": True}),
        ("SGDNesterov8bit", "SGD", {"nesterov": True, "momentum": 0.9, "state_dtype": INT8}),
    ],
)
def test_a_trainers_name_gives_the_algorithm_and_the_bits(name, cls, settings):
    optimizer = steepest.create(name, make_params(), use_triton=True)
    assert type(optimizer) is getattr(steepest, cls)
    assert optimizer.param_groups[0].items() >= settings.items()


@pytest.mark.parametrize(
    ("name", "instead"),
    [("paged_adamw_32bit", "AdamW8bit"), ("PagedLion8bit", "Lion8bit"), ("paged_ademamix_8bit", "AdEMAMix with state")],
)
def test_a_paged_name_leads_to_our_8_bit_class(name, instead):
    with pytest.raises(ValueError, match=f"use {instead}"):
        steepest.create(name, make_params())
    with pytest.raises(AttributeError, match="use AdamW8bit"):
        pkgutil.resolve_name("steepest.PagedAdamW8bit")


def as_kohya(name, line):
    arguments = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in line.split())}
    return pkgutil.resolve_name(f"steepest.{name}")(make_params(), lr=1e-4, **arguments)


@pytest.mark.parametrize(
    ("name", "line", "settings"),
    [
        ("AdamW8bit", "weight_decay=0.1 betas=0.9,0.99 min_8bit_size=4096 is_paged=False", {"betas": (0.9, 0.99)}),
        ("AdamW", "optim_bits=8 correct_bias=False", {"state_dtype": INT8, "bias_correction": False}),
        ("AdamW", "state_dtype='int4' kahan_sum=True", {"state_dtype": INT4, "rounding": "compensated"}),
        ("Lion", "use_triton=True decoupled_weight_decay=False", {}),
        ("AdEMAMix", "t_alpha=100 t_beta3=200", {"alpha_warmup": 100, "beta3_warmup": 200}),
        ("LAMB", "bias_correction=True grad_averaging=True trust_clip=False", {}),
        ("Adafactor", "scale_parameter=False relative_step=False warmup_init=False", {"relative_step": False}),
        ("Prodigy", "decouple=True d_coef=2 safeguard_warmup=True fsdp_in_use=False slice_p=11", {"d_coef": 2}),
    ],
)
def test_settings_take_effect(name, line, settings):
    assert as_kohya(name, line).param_groups[0].items() >= settings.items()


@pytest.mark.parametrize(
    ("name", "line", "advice"),
    [
        ("AdamW8bit", "percentile_clipping=5", "max_grad_norm"),
        ("AdamW8bit", "min_8bit_size=16384", "a group with state_dtype='float32'"),
        ("AdamW8bit", "is_paged=True", "leave it out"),
        ("AdamW8bit", "state_dtype='int4'", "use the plain class"),
        ("AdamW4bit", "block_size=2048", "256 elements"),
        ("AdamW", "optim_bits=8 state_dtype='int4'", "was given too"),
        ("Lion", "decoupled_weight_decay=True", "divide weight_decay"),
        ("LAMB", "trust_clip=True", "only LARS"),
    ],
)
def test_or_get_an_error_that_says_what_to_write(name, line, advice):
    with pytest.raises(ValueError, match=advice):
        as_kohya(name, line)
