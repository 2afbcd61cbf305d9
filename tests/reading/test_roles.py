"""`steepest.roles` on models that users write themselves, and its overrides."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn

import steepest

pytestmark = pytest.mark.filterwarnings("error")


def model_of(**parts):
    model = nn.Module()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def blocks():
    return nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))


def transformer():
    return model_of(tokens=nn.Embedding(20, 8), blocks=blocks(), head=nn.Linear(8, 20))


def matrix(*shape):
    return nn.Parameter(torch.zeros(shape))


def having(kind, roles):
    return {name.removesuffix(".weight") for name, role in roles.items() if role.role == kind}


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))


@pytest.mark.parametrize(
    ("parts", "heads"),
    [
        (lambda: {"head": nn.Linear(8, 20), "tokens": nn.Embedding(20, 8), "blocks": blocks()}, {"head"}),
        (lambda: {"head": nn.Linear(8, 3), "stem": nn.Linear(5, 8), "blocks": blocks()}, {"head"}),
        (lambda: {"blocks": blocks(), "words": nn.Linear(8, 20), "value": nn.Linear(8, 1)}, {"words", "value"}),
        (
            lambda: {"blocks": blocks(), "tasks": nn.ModuleList([mlp(8, 8, 3), mlp(8, 8, 4)])},
            {"tasks.0.1", "tasks.1.1"},
        ),
        (lambda: {"actor": mlp(4, 16, 16, 2), "critic": mlp(4, 16, 16, 1)}, {"actor.2", "critic.2"}),
        (lambda: {"body": mlp(4, 16, 16), "actor": nn.Linear(16, 2), "critic": nn.Linear(16, 1)}, {"actor", "critic"}),
        (lambda: {"conv": nn.Conv2d(1, 4, 3), "fc1": nn.Linear(64, 16), "fc2": nn.Linear(16, 10)}, {"fc2"}),
        (lambda: {"conv": nn.Conv2d(3, 8, 3), "mask": nn.Conv2d(8, 2, 1), "fc": nn.Linear(8, 5)}, {"mask", "fc"}),
        (lambda: {"tokens": nn.Embedding(20, 8), "rnn": nn.LSTM(8, 16), "out": nn.Linear(16, 20)}, {"out"}),
        (lambda: {"net": mlp(8, 8, 8, 8)}, {"net.2"}),
        (lambda: {"net": nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(2))}, {"net.1"}),
    ],
)
def test_every_output_layer_is_a_head_and_no_other(parts, heads):
    model = model_of(**parts())
    roles = steepest.roles(model)
    assert having("head", roles) == heads
    matrices = {name.removesuffix(".weight") for name in roles if "weight" in name and "norm" not in name}
    assert having("hidden", roles) == matrices - heads - {"tokens"}


def test_a_bare_matrix_in_a_block_is_hidden_and_a_bare_stack_is_stacked():
    model = transformer()
    for block in model.blocks:
        block.mixing, block.experts = matrix(8, 8), matrix(4, 8, 16)
    roles = steepest.roles(model)
    assert [roles[f"blocks.1.{name}"][1:5] for name in ("mixing", "experts")] == [
        ("hidden", 2, True, False),
        ("hidden", 2, True, True),
    ]


def test_what_a_model_or_a_parameter_declares_about_decay_is_obeyed():
    class Declaring(nn.Sequential):
        def no_weight_decay(self):
            return ["0.weight", self[3].weight]

    model = Declaring(*mlp(4, 5, 6, 7, 8))
    model[1].weight._no_weight_decay = True
    assert [name for name, role in steepest.roles(model).items() if role.decay] == ["2.weight"]


def test_a_tied_weight_is_listed_once_and_found_by_both_names():
    model = transformer()
    model.head.weight = model.tokens.weight
    roles = steepest.roles(model)
    assert list(roles) == [name for name, _ in model.named_parameters()]
    assert roles["head.weight"] == roles["tokens.weight"] == ((20, 8), "embedding", 0, True, False, 1)


def test_a_wrapped_model_reads_as_the_model():
    model = transformer()
    for wrapped in nn.DataParallel(model), torch.compile(model):
        assert list(steepest.roles(wrapped).values()) == list(steepest.roles(model).values())


def test_where_it_is_unsure_it_says_so_once_and_the_override_that_it_names_settles_it():
    model = transformer()
    model.prototypes = matrix(5, 8)
    with pytest.warns(UserWarning, match=r"prototypes \(taken as other\) unsure.*overrides=") as caught:
        steepest.Muon(model)
    assert len(caught) == 1
    assert steepest.roles(model, overrides={"prototypes": {"role": "hidden"}})["prototypes"].role == "hidden"


def test_an_actor_as_wide_as_its_observations_is_an_unsure_head():
    widths = {"a1": (4, 16), "actor": (16, 4), "c1": (4, 16), "critic": (16, 1)}
    with pytest.warns(UserWarning, match=r"role of actor.weight \(taken as head\) unsure"):
        roles = steepest.roles(model_of(**{name: nn.Linear(*pair) for name, pair in widths.items()}))
    assert having("head", roles) == {"actor", "critic"}


def test_a_weight_in_the_shape_of_a_kernel_is_not_taken_for_a_stack():
    model = nn.Sequential(model_of(weight=matrix(16, 16, 3, 3)), model_of(weight=matrix(16, 16, 3)), nn.Linear(16, 2))
    with pytest.warns(UserWarning, match=r"role of 1.weight \(taken as hidden\) unsure.*'stacked': True"):
        roles = steepest.roles(model)
    assert [(roles[name].role, roles[name].stacked) for name in ("0.weight", "1.weight")] == [("hidden", False)] * 2


def test_the_biases_of_experts_are_no_matrices_and_a_stack_that_is_made_hidden_is_stacked():
    model = transformer()
    for block in model.blocks:
        block.offsets, block.b1, block.odd = matrix(4, 1, 8), matrix(4, 16), matrix(4, 5, 7)
    roles = steepest.roles(model, {"*.odd": {"role": "hidden"}})
    found = [(roles[f"blocks.0.{name}"].role, roles[f"blocks.0.{name}"].stacked) for name in ("offsets", "b1", "odd")]
    assert found == [("other", False), ("other", False), ("hidden", True)]


def test_a_scripted_or_traced_model_reads_as_the_model():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 16), nn.Linear(16, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated both
        scripted, traced = torch.jit.script(model), torch.jit.trace(model, torch.arange(3))
    assert steepest.roles(scripted) == steepest.roles(traced) == steepest.roles(model)


def test_it_prints_as_a_table():
    roles = steepest.roles(mlp(4, 6, 2), overrides={"0.weight": {"split": 3}})
    assert str(roles).splitlines() == [
        "name      shape   role             depth  decay",
        "0.weight  (6, 4)  hidden, split 3  1      yes",
        "0.bias    (6,)    other            1      no",
        "1.weight  (2, 6)  head             1      yes",
        "1.bias    (2,)    other            1      no",
    ]


def test_later_overrides_go_over_earlier_ones_and_reach_the_groups():
    roles = steepest.roles(
        transformer(), {"*": {"decay": False, "depth": 3}, "head.weight": {"decay": True, "depth": 1}}
    )
    groups = steepest.AdamW(roles.groups(lr=1.0, weight_decay=0.1, layer_decay=0.5)).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(1.0, 0.0), (0.25, 0.1)]
    assert groups[1]["param_names"] == ["head.weight"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"head": {"role": "hidden"}}, "matches no parameter of Module. A pattern covers a whole name"),
        ({"head.weight": "hidden"}, "must be a dict"),
        ({"head.weight": {"lr": 1}}, "keys among"),
        ({"head.weight": {"role": "output"}}, "role of head.weight must be one of"),
        ({"head.weight": {"depth": -1}}, "depth of head.weight"),
        ({"head.weight": {"split": 2}}, "only a hidden matrix can be stacked or split"),
        ({"head.bias": {"role": "hidden"}}, "cannot be a hidden matrix"),
        ({"*.in_proj_weight": {"split": 5}}, "split=5 does not divide the 24 rows"),
    ],
)
def test_a_bad_override_is_refused_with_its_cause(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        steepest.roles(transformer(), overrides)


def test_only_a_module_can_be_read_and_only_blocks_can_have_layer_decay():
    with pytest.raises(TypeError, match="Module, got generator"):
        steepest.roles(transformer().parameters())
    with pytest.raises(ValueError, match="needs repeated blocks"):
        steepest.roles(mlp(4, 5, 6)).groups(1.0, 0.1, layer_decay=0.9)


@pytest.mark.parametrize("copied", ["blocks", "model"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_frozen_copy_changes_no_rate(copied, is_first):
    def rates(model):
        groups = steepest.roles(model).groups(1.0, 0.1, 0.5)
        return {param: (group["lr"], group["weight_decay"]) for group in groups for _, param in group["params"]}

    student = transformer()
    teacher = copy.deepcopy(student.blocks if copied == "blocks" else student).requires_grad_(False)
    parts = dict(student.named_children()) if copied == "blocks" else {"student": student}
    both = model_of(**{"teacher": teacher} | parts if is_first else parts | {"teacher": teacher})
    assert rates(both) == rates(student)
    assert len(steepest.roles(both)) == len([*both.parameters()])


def test_a_frozen_block_among_the_others_is_a_level():
    model = transformer()
    model.blocks[1].requires_grad_(False)
    assert [role.depth for name, role in steepest.roles(model).items() if name.endswith("linear1.weight")] == [1, 2]


def test_the_layout_of_a_matrix_can_be_overridden():
    roles = steepest.roles(transformer(), {"blocks.0.linear1.weight": {"transposed": True, "split": 8}})
    assert "split 8, transposed" in repr(roles)
    assert steepest.Muon(roles).param_groups[2]["transposes"] == ("blocks.0.linear1.weight",)
