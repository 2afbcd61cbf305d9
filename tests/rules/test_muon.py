"""What is particular to Muon and NorMuon: torch's class, the split of a model, and the keys of a group."""

import copy
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import steepest
from steepest import functional, rules
from tests.rules import papers
from tests.rules.test_modern import ORDERS, TIGHT, doubles, handed_over, needs_torchs_muon
from tests.support import BITWISE, make_params, set_grads, train
from tests.table import MODERN_CASES, TABLE, Case

pytestmark = pytest.mark.usefixtures("float64_default")
BOTH = pytest.mark.parametrize("name", ["Muon", "NorMuon"])


def assert_moved_alike(ours, theirs, shapes):
    for param, other, start in zip(ours, theirs, make_params(shapes=shapes), strict=True):
        assert (param - other).norm() < 0.03 * (other - start).norm()


MUON_SHAPES = [(48, 32), (24, 64), (48, 32)]


@needs_torchs_muon
@pytest.mark.parametrize("case", [case for case in MODERN_CASES if case.name == "Muon"], ids=str)
@pytest.mark.parametrize("steps", [1, 30])
def test_muon_is_within_three_percent_of_torchs(case, steps):
    ours, theirs = (make_params(shapes=MUON_SHAPES) for _ in range(2))
    train(case.ours(ours, weight_decay=0), range(steps))
    train(case.torchs(theirs, weight_decay=0), range(steps))
    assert_moved_alike(ours, theirs, MUON_SHAPES)


@pytest.mark.parametrize(("native", "least", "most"), [(False, 0, 1e-4), (True, 1e-3, 0.03)])
def test_muon_iterates_in_bfloat16_only_where_the_cpu_has_it(native, least, most, monkeypatch):
    monkeypatch.setattr("steepest.rules.newton_schulz._cpu_multiplies_bfloat16", lambda: native)
    (param,), (start,) = make_params(shapes=[(40, 64)]), doubles([(40, 64)])
    train(steepest.Muon([param], lr=0.1, weight_decay=0), [0])
    (expected,) = papers.muon(start, [param.grad.double()], lr=0.1, weight_decay=0)
    assert least <= (param - expected).norm() / (expected - start).norm() < most


@needs_torchs_muon
@ORDERS
def test_muons_checkpoints_pass_to_torchs_class_and_back(libraries):
    case, expected = Case("Muon", {"lr": 0.1, "weight_decay": 0}), make_params(shapes=MUON_SHAPES)
    train(case.torchs(expected), range(9))
    assert_moved_alike(handed_over(case, make_params(shapes=MUON_SHAPES), libraries), expected, MUON_SHAPES)


def orthogonalised(optimizer):
    return {name for group in optimizer.param_groups if group["use_muon"] for name in group["param_names"]}


def language_model():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 4), nn.Linear(4, 9))


def test_muon_leaves_embeddings_norms_biases_and_the_head_to_adamw():
    assert orthogonalised(steepest.Muon(language_model())) == {"1.weight", "3.weight"}


def test_muon_takes_convolutions_attention_and_recurrences():
    layers = nn.Conv2d(2, 3, 3), nn.LayerNorm((3, 3)), nn.MultiheadAttention(4, 2, add_bias_kv=True), nn.GRU(2, 2)
    hidden = {"0.weight", "2.in_proj_weight", "2.out_proj.weight", "3.weight_ih_l0", "3.weight_hh_l0"}
    assert orthogonalised(steepest.Muon(nn.Sequential(*layers, nn.Conv1d(3, 2, 1)))) == hidden


def test_muon_leaves_a_tied_head_to_adamw_and_takes_the_matrix_before_it():
    model = language_model()
    model[4].weight = model[0].weight
    assert orthogonalised(steepest.Muon(model)) == {"1.weight", "3.weight"}


def test_muon_steps_a_model_as_two_optimizers_under_one_norm_and_schedule():
    model = language_model()
    twin = copy.deepcopy(model)
    hidden = [twin[1].weight, twin[3].weight]
    rest = [param for param in twin.parameters() if param not in set(hidden)]
    ours = steepest.Muon(model, lr=0.1, adamw_lr=0.02, adamw_betas=(0.8, 0.9), adamw_eps=0.01, max_grad_norm=1.0)
    rest = [{"params": [param], "weight_decay": 0.1 * (param.ndim > 1)} for param in rest]
    pair = steepest.Muon(hidden, lr=0.1), torch.optim.AdamW(rest, 0.02, (0.8, 0.9), 0.01, weight_decay=0.1)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in (ours, *pair)]
    for step in range(5):
        set_grads(model.parameters(), step)
        set_grads(twin.parameters(), step)
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for part in (ours, *pair, *schedules):
            part.step()
    assert_close(list(model.parameters()), list(twin.parameters()), **TIGHT)


def test_a_group_overrides_muons_split():
    model = language_model()
    groups = [{"params": [model[4].weight]}, {"params": model[1].parameters(), "use_muon": False}]
    optimizer = steepest.Muon(groups, lr=0.1, adamw_lr=0.02)
    optimizer = copy.deepcopy(optimizer)
    optimizer.add_param_group({"params": [model[3].weight], "use_muon": False})
    optimizer.add_param_group({"params": [model[3].bias], "use_muon": False, "lr": 0.5})
    train(optimizer, [0])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.02, 0.02, 0.5]
    states = [optimizer.state[group["params"][0]] for group in optimizer.param_groups]
    assert ["momentum_buffer" in state for state in states] == [True, False, False, False]


def test_explain_shows_muons_split():
    lines = steepest.Muon(language_model()).explain().splitlines()
    assert "2 tensors, 48 parameters" in lines[1]
    assert "whole tensors" in lines[1]
    assert lines[2].strip() == "parameter '1.weight', parameter '3.weight'"
    assert "7 tensors" in lines[3]
    assert "AdamW" in lines[3]


def test_muon_refuses_a_vector_and_says_what_to_do():
    with pytest.raises(ValueError, match=r"Muon .*\(3,\).*use_muon=False"):
        steepest.Muon(make_params())


def by_the_paper(name, start, grads, rows, **arguments):
    """The last weights, where every `rows` rows of the last two dimensions are a parameter of their own."""
    starts, *grads = (each.detach().reshape(-1, rows, start.shape[-1]) for each in (start, *grads))
    runs = [[*TABLE[name].paper(matrix, own, **arguments)][-1] for matrix, *own in zip(starts, *grads, strict=True)]
    return torch.stack(runs).view(start.shape)


def trained(optimizer, steps=3):
    """The gradients of each parameter."""
    params, grads = [param for group in optimizer.param_groups for param in group["params"]], []
    for step in range(steps):
        set_grads(params, step)
        for param in params:
            param.grad = torch.empty_like(param).copy_(param.grad)
        optimizer.step()
        grads.append([param.grad for param in params])
    return zip(*grads, strict=True)


@BOTH
@given(
    leading=st.lists(st.integers(1, 3), max_size=2),
    split=st.integers(1, 3),
    sides=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    is_transposed=st.booleans(),
    backend=st.sampled_from(["auto", "torch"]),
)
def test_each_matrix_of_a_stack_or_a_split_is_a_parameter_of_its_own(
    name, leading, split, sides, is_transposed, backend
):
    starts = doubles([(*leading, split * sides[0], sides[1])] * 2)
    params = [(start.mT.contiguous().mT if is_transposed else start).detach().clone() for start in starts]
    optimizer = getattr(steepest, name)([{"params": params, "stacked": True, "split": split}], lr=0.1, backend=backend)
    for param, start, grads in zip(params, starts, trained(optimizer), strict=True):
        assert_close(param, by_the_paper(name, start, grads, sides[0], lr=0.1), rtol=1e-7, atol=1e-7)


@BOTH
def test_a_split_convolution_is_flattened_and_then_cut(name):
    (param,), (start,) = doubles([(6, 2, 2, 2)]), doubles([(6, 2, 2, 2)])
    (grads,) = trained(getattr(steepest, name)([{"params": [param], "split": 2}], lr=0.1))
    expected = by_the_paper(name, start.flatten(1), [grad.flatten(1) for grad in grads], 3, lr=0.1)
    assert_close(param.flatten(1), expected, **TIGHT)


@BOTH
def test_an_expert_without_tokens_only_decays_and_spoils_no_other(name):
    (param,), (start,) = doubles([(3, 4, 6)]), doubles([(3, 4, 6)])
    set_grads([param], 0)
    param.grad[1] = 0
    getattr(steepest, name)([{"params": [param], "stacked": True}], lr=0.1).step()
    assert_close(param[1], 0.99 * start[1], **TIGHT)
    assert_close(param[::2], by_the_paper(name, start[::2], [param.grad[::2]], 4, lr=0.1), **TIGHT)


@BOTH
def test_the_functional_form_takes_a_stack(name):
    (start,), rule = doubles([(2, 6, 4)]), getattr(rules, name)(lr=0.1, stacked=True, split=2)
    new, _ = functional.update(rule, start, start.sin(), functional.init(rule, start))
    assert_close(new, by_the_paper(name, start, [start.sin()], 3, lr=0.1), **TIGHT)


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP"])
def test_a_bare_stack_is_flattened_with_a_warning_that_its_key_ends(name):
    cls, (bare, told) = getattr(steepest, name), (doubles([(4, 2, 2)]) for _ in range(2))
    with pytest.warns(UserWarning, match=rf"{name} flattens .*\(4, 2, 2\).*stacked=True"):
        train(cls(bare), range(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(cls([{"params": told, "stacked": False}]), range(3))
        cls(nn.Sequential(nn.Conv1d(2, 3, 2), nn.Conv1d(3, 3, 2), nn.Conv1d(3, 2, 2)))
    assert_close(bare, told, **BITWISE)


@pytest.mark.parametrize(("split", "cause"), [(4, "split=4 does not divide the 6 rows"), (0, "split"), (1.5, "split")])
def test_a_bad_split_is_refused(split, cause):
    with pytest.raises(ValueError, match=cause):
        steepest.Muon([{"params": doubles([(6, 4)]), "split": split}])


def test_a_key_that_changes_between_steps_is_obeyed():
    params, expected = doubles([(6, 4)]), doubles([(6, 4)])
    optimizer = steepest.Muon(params, lr=0.0, momentum=0.0)
    train(optimizer, [0])
    optimizer.param_groups[0] |= {"lr": 0.1, "split": 2}
    train(optimizer, [1])
    assert_close(params[0], by_the_paper("Muon", expected[0], [params[0].grad], 3, lr=0.1, momentum=0.0), **TIGHT)


@BOTH
@pytest.mark.parametrize(
    ("keys", "arguments", "expected"),
    [
        ({"betas": (0.8, 0.9), "eps": 0.01}, {}, ((0.8, 0.9), 0.01, 0.1)),
        ({"adamw_weight_decay": 0.2}, {}, ((0.9, 0.95), 1e-8, 0.2)),
        ({}, {"eps": 0.5, "adamw_weight_decay": 0.3}, ((0.9, 0.95), 1e-8, 0.3)),
        ({"weight_decay": 0.2, "adamw_eps": 0.1, "eps": 0.5}, {"adamw_weight_decay": 0.0}, ((0.9, 0.95), 0.1, 0.2)),
    ],
)
def test_adamws_group_obeys_its_keys_also_after_a_resume(name, keys, arguments, expected):
    ours, theirs = doubles(), doubles()
    build = getattr(steepest, name)
    first = build([{"params": ours, "use_muon": False} | keys], adamw_lr=0.1, **arguments)
    train(first, range(3))
    resumed = build([{"params": ours, "use_muon": False}])
    resumed.load_state_dict(first.state_dict())
    train(resumed, range(3, 6))
    train(torch.optim.AdamW(theirs, 0.1, *expected), range(6))
    assert_close(ours, theirs, **TIGHT)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(4), nn.Linear(4, 12, bias=False)
        self.up, self.down = nn.Parameter(torch.randn(3, 8, 4)), nn.Parameter(torch.randn(3, 4, 8))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(1, 5, 4))
        self.blocks, self.head = nn.ModuleList([Experts(), Experts()]), nn.Linear(4, 7)


@BOTH
@pytest.mark.parametrize("in_backward", [False, True])
def test_each_parameter_of_a_model_is_stepped_as_its_role_says(name, in_backward):
    model = Mixture()
    overrides = {"*.qkv.weight": {"split": 3}, "blocks.0.up": {"decay": False}}
    optimizer = getattr(steepest, name)(steepest.roles(model, overrides), lr=0.1, adamw_lr=0.2, adamw_weight_decay=0.3)
    starts = copy.deepcopy(dict(model.named_parameters()))
    if in_backward:
        steepest.step_in_backward(optimizer)
    sum(param.sin().sum() for param in model.parameters()).backward()
    optimizer.step()
    for key, param in model.named_parameters():
        start = starts[key].detach()
        if rows := {"up": 8, "down": 4, "qkv.weight": 4}.get(key[len("blocks.0.") :]):
            decay = 0.0 if key == "blocks.0.up" else 0.1
            expected = by_the_paper(name, start, [start.cos()], rows, lr=0.1, weight_decay=decay)
        else:
            decay = 0.0 if key == "pos_embed" or param.ndim == 1 else 0.3
            (expected,) = papers.adamw(start, [start.cos()], 0.2, (0.9, 0.95), 1e-8, decay)
        assert_close(param, expected, **TIGHT, msg=key)


def test_a_model_with_experts_and_convolutions_has_two_groups_as_any_other():
    model = Mixture()
    for block in model.blocks:
        block.conv = nn.Conv1d(4, 4, 3)
    optimizer, start = steepest.Muon(model, lr=0.1), copy.deepcopy(block)
    assert [group["use_muon"] for group in optimizer.param_groups] == [True, False]
    train(optimizer, [0])
    assert_close(block.up, by_the_paper("Muon", start.up, [block.up.grad], 8, lr=0.1), **TIGHT)
    assert_close(block.conv.weight, *papers.muon(start.conv.weight, [block.conv.weight.grad], lr=0.1), **TIGHT)


def test_a_group_whose_list_is_edited_still_knows_its_parameters_also_in_a_copy():
    model, added = Mixture(), torch.ones(3)
    model, optimizer = copy.deepcopy((model, steepest.Muon(model, adamw_lr=1.0)))
    optimizer.param_groups[1]["params"].insert(0, added)
    before = model.pos_embed.detach().clone()
    set_grads(optimizer.param_groups[1]["params"], 0, scale=0.0)
    optimizer.step()
    assert_close([model.pos_embed, added], [before, torch.full((3,), 0.9)])


def test_normuon_gives_every_neuron_the_same_step_at_first():
    param = torch.zeros(12, 4)
    param.grad = torch.randn(12, 4) * torch.logspace(-2, 0, 12)[:, None]
    steepest.NorMuon([param], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
    assert_close(param.square().mean(1).sqrt(), torch.full((12,), 0.2))


@BOTH
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("split", [1, 3])
def test_a_transposed_matrix_takes_the_step_of_a_linear_layer(name, stacked, split, quick_backend):
    (plain,) = make_params(quick_backend.device, torch.float64, [(2, 12, 5) if stacked else (12, 5)])
    turned, keys = plain.detach().mT.contiguous(), {"stacked": stacked, "split": split}
    groups = [{"params": [plain], **keys}, {"params": [turned], "transposed": True, **keys}]
    optimizer = getattr(steepest, name)(groups, lr=0.1, backend=quick_backend.name)
    for step in range(3):
        set_grads([plain], step)
        turned.grad = plain.grad.mT.contiguous()
        optimizer.step()
    assert_close(turned.mT, plain, **TIGHT)


@BOTH
def test_gpt2_is_stepped_as_if_it_had_linear_layers_and_resumes(name):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2))
    hidden = [layer.weight for layer in model.modules() if type(layer).__name__ == "Conv1D"]
    linear = [weight.detach().mT.contiguous() for weight in hidden]
    ours, theirs = (getattr(steepest, name)(params, lr=0.1) for params in (model, linear))
    for step in range(2):
        set_grads(hidden, step)
        for weight, other in zip(hidden, linear, strict=True):
            other.grad = weight.grad.mT.contiguous()
        ours.step(), theirs.step()
        ours.load_state_dict(ours.state_dict())
    assert_close([weight.mT for weight in hidden], linear, **TIGHT)


@BOTH
def test_a_split_of_gpt2s_attention_counts_its_columns(name):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2))
    fused = model.transformer.h[0].attn.c_attn.weight
    parts = [part.contiguous() for part in fused.detach().mT.chunk(3)]
    ours = getattr(steepest, name)(steepest.roles(model, {"*.c_attn.weight": {"split": 3}}), lr=0.1)
    ours.load_state_dict(ours.state_dict())
    set_grads([fused], 0)
    for part, grad in zip(parts, fused.grad.mT.chunk(3), strict=True):
        part.grad = grad.contiguous()
    ours.step(), getattr(steepest, name)(parts, lr=0.1).step()
    assert_close(fused.mT, torch.cat(parts), **TIGHT)


def test_normuon_resumes_with_stacks_in_a_model():
    train(first := steepest.NorMuon(Mixture()), [0])
    second = steepest.NorMuon(Mixture())
    second.load_state_dict(first.state_dict())
    assert_close(second.state_dict()["state"], first.state_dict()["state"], **BITWISE)
