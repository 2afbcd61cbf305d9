"""`steepest.create`, with values as a YAML loader gives them."""

import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.support import make_params, train
from tests.table import MODERN, OPTIMIZERS


@pytest.mark.parametrize("name", [case.name for case in OPTIMIZERS + MODERN])
def test_every_optimizer_is_found_in_any_letter_case(name):
    for spelling in (name, name.lower(), name.upper()):
        assert type(steepest.create(spelling, torch.nn.Linear(1, 1))) is getattr(steepest, name)


@pytest.mark.parametrize(
    ("option", "given", "meant"),
    [
        ("lr", "1e-3", 1e-3),  # YAML 1.1 reads a number without a dot as a string
        ("lr", "3E-4", 3e-4),
        ("weight_decay", 0, 0),
        ("betas", [0.9, 0.95], (0.9, 0.95)),
        ("betas", [0, "99e-2"], (0, 0.99)),
        ("betas", "(0.9, 0.95)", (0.9, 0.95)),
        ("amsgrad", True, True),
        ("amsgrad", "false", False),
        ("skip_nonfinite", "True", True),
        ("max_grad_norm", None, None),
        ("max_grad_norm", "None", None),
        ("max_grad_norm", "1", 1),
    ],
)
def test_a_value_means_what_its_writer_meant(option, given, meant):
    value = steepest.create("adamw", make_params(), **{option: given}).param_groups[0][option]
    assert (value, type(value)) == (meant, type(meant))


def test_a_configured_optimizer_trains_as_torchs():
    ours, theirs = make_params(), make_params()
    config = {"name": "adamw", "lr": "1e-1", "betas": [0.8, "9e-1"], "maximize": "no", "backend": "torch"}
    optimizer = steepest.create(params=ours, **config)
    train(optimizer, range(3))
    train(torch.optim.AdamW(theirs, lr=0.1, betas=(0.8, 0.9)), range(3))
    assert_close(ours, theirs)
    assert "backend='torch'" in optimizer.explain()


@pytest.mark.parametrize(
    ("name", "options", "match"),
    [
        ("adam_w", {}, "'adam_w'; did you mean 'AdamW'"),
        ("xyz", {}, "there are: .*RMSprop"),
        ("adamw", {"weight_decy": 0.1}, "'weight_decy'; did you mean 'weight_decay'"),
        ("adamw", {"ema": 0.9, "lr": 1}, "no option 'ema'"),
        ("adamw", {"options": {}}, "no option 'options'"),
        ("sgd", {"betas": [0.9, 0.99]}, "SGD takes no option 'betas'"),
        ("adamw", {"lr": "fast"}, "lr .*'fast'"),
        ("adamw", {"lr": "-1e-3"}, "lr .*-0.001"),
        ("adamw", {"lr": None}, "lr .*None"),
        ("adamw", {"betas": [0.9]}, "betas must be 2 numbers"),
        ("adamw", {"amsgrad": "flase"}, "amsgrad .*'flase'"),
    ],
)
def test_a_mistake_is_an_error_that_names_it(name, options, match):
    with pytest.raises(ValueError, match=match):
        steepest.create(name, make_params(), **options)
