"""Sparse gradients against torch's classes, in float64."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import steepest
from tests.sparse.support import lookups, sparse, table, train
from tests.support import FLOAT64_ROUNDING, make_params, params_of, through_file
from tests.table import Case

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
CASES = [
    Case("SparseAdam", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "maximize": True}),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    Case("SGD", {"lr": 0.1}),
]
every_case = pytest.mark.parametrize("case", CASES, ids=str)


def assert_agree(ours, torchs):
    for param, expected in zip(params_of(ours), params_of(torchs), strict=True):
        assert_close(param.cpu(), expected, **FLOAT64_ROUNDING)
        for key, value in torchs.state[expected].items():
            found = torch.as_tensor(ours.state[param][key]).cpu()
            assert_close(found, torch.as_tensor(value), check_dtype=False, **FLOAT64_ROUNDING)


@every_case
@pytest.mark.parametrize("width", [1, 7, 130, 600])
def test_repeated_unordered_and_no_indices(case, width, backend):
    ours, torchs = case.ours([table(width, device=backend.device)], backend=backend.name), case.torchs([table(width)])
    for optimizer in ours, torchs:
        for step, count in enumerate([0, 12, 0, 1, 5]):
            train(optimizer, [step], count=count)
    assert_agree(ours, torchs)
    assert ("only the rows that were looked up, fused" in ours.explain()) == (backend.name != "torch")


@given(st.sampled_from(CASES), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.randoms(), st.integers(0, 400))
def test_any_shape_layout_and_number_of_sparse_dimensions(case, shape, random, count):
    order = random.sample(range(len(shape)), len(shape))
    (start,), which = make_params(dtype=torch.float64, shapes=[shape]), {"sparse_dims": random.randint(1, len(shape))}
    param = nn.Parameter(torch.empty_permuted(shape, order, dtype=start.dtype).copy_(start.detach()))
    ours, torchs = case.ours([param]), case.torchs([start])
    for optimizer in ours, torchs:
        train(optimizer, range(3), count=count, **which)
    assert_agree(ours, torchs)


@every_case
@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3)], ids=str)
def test_two_sparse_dimensions(case, shape, backend):
    ours = case.ours(make_params(backend.device, torch.float64, [shape]), backend=backend.name)
    torchs = case.torchs(make_params(dtype=torch.float64, shapes=[shape]))
    for optimizer in ours, torchs:
        train(optimizer, range(3), sparse_dims=2)
    assert_agree(ours, torchs)


@every_case
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Embedding(9, 5, sparse=True, padding_idx=2),
        lambda: nn.Embedding(9, 5, sparse=True, max_norm=1.0),
        lambda: nn.EmbeddingBag(9, 5, sparse=True, mode="sum"),
        lambda: nn.EmbeddingBag(9, 5, sparse=True, mode="mean", padding_idx=2),
    ],
    ids=["padding", "max_norm", "bag", "mean-bag-padding"],
)
@pytest.mark.parametrize("loss", [torch.sum, lambda x: x.sin().sum()], ids=["expanded", "plain"])
def test_layers_with_accumulation_and_a_schedule(case, layer, loss):
    optimizers = []
    for make in case.ours, case.torchs:
        torch.manual_seed(0)
        model = layer().double()
        optimizers.append(optimizer := make(model.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for batches in [*torch.randint(9, (3, 2, 4, 3)), torch.full((1, 4, 3), 2)]:
            optimizer.zero_grad(set_to_none=len(batches) == 2)
            for batch in batches:
                loss(model(batch)).backward()
            optimizer.step()
            scheduler.step()
    assert_agree(*optimizers)


@every_case
@pytest.mark.parametrize("from_torch", [True, False], ids=["from", "to"])
def test_checkpoints_pass_both_ways(case, from_torch):
    saving, loading = (case.torchs, case.ours) if from_torch else (case.ours, case.torchs)
    first, whole = saving([param := table()]), case.torchs([table()])
    train(first, range(3))
    second = loading([param], lr=7.0)
    second.load_state_dict(through_file(first.state_dict()))
    train(second, range(3, 6))
    train(whole, range(6))
    assert_agree(second, whole)


@every_case
def test_torch_goes_on_exactly_from_torch_state_dict(case):
    first, whole = case.ours([param := table()]), case.torchs([table()])
    train(first, range(3))
    second = case.torchs([param])
    second.load_state_dict(through_file(first.torch_state_dict()))
    train(second, range(3, 6))
    train(whole, range(6))
    assert_agree(second, whole)


def test_sparse_adam_has_torchs_signature_and_refuses_adams_checkpoint():
    ours, torchs = (inspect.signature(each.SparseAdam).parameters.values() for each in (steepest, torch.optim))
    assert [(each.name, each.default) for each in ours][: len(torchs)] == [(each.name, each.default) for each in torchs]
    with pytest.raises(ValueError, match="another algorithm"):
        steepest.SparseAdam([table()]).load_state_dict(torch.optim.Adam([table()]).state_dict())


@every_case
def test_the_norm_is_that_of_the_summed_gradient(case, backend):
    """Two lookups of one row cancel. A dense parameter and a second table count too."""

    def stepped(optimizer, clip):
        first, second, dense = params_of(optimizer)
        first.grad = sparse([4, 1, 4], torch.tensor([[100.0], [3.0], [-100.0]]), first)
        second.grad = sparse([2, 2], torch.tensor([[1.0], [3.0]]), second)
        dense.grad = torch.full_like(dense, 12.0) if clip == 1 else sparse([0], torch.tensor([[12.0]]), dense)
        for param in first, second, dense:
            param.grad.mul_(clip)
        optimizer.step()
        return optimizer

    shapes = [(5, 1), (5, 1), (1, 1)]
    ours = case.ours(make_params(backend.device, torch.float64, shapes), backend=backend.name, max_grad_norm=1.0)
    torchs = case.torchs(make_params(dtype=torch.float64, shapes=shapes))
    assert_agree(stepped(ours, 1), stepped(torchs, 1 / (13 + 1e-6)))
    assert ours.last_step.grad_norm.item() == ours.grad_norm().item() == pytest.approx(13, rel=1e-14)
    params_of(ours)[1].grad = None
    ours.step()
    assert ours.last_step.grad_norm.item() == pytest.approx(153**0.5, rel=1e-14)


@every_case
@pytest.mark.parametrize("how", ["update", "update_", "differentiable"])
def test_the_functions_agree(case, how):
    rule, params = getattr(steepest.rules, case.name)(**case.arguments), [table().detach()]
    state, torchs = steepest.functional.init(rule, params), case.torchs([table()])
    for step in range(3):
        grads = [lookups(params[0], step)]
        if how == "update_":
            steepest.functional.update_(rule, params, grads, state)
        else:
            params, state = steepest.functional.update(rule, params, grads, state, differentiable=how != "update")
    train(torchs, range(3))
    assert_close(params, params_of(torchs), **FLOAT64_ROUNDING)


def test_every_public_name_of_torchs_is_there():
    from steepest.lr_scheduler import StepLR

    assert StepLR is torch.optim.lr_scheduler.StepLR
    assert set(torch.optim.__all__) <= set(steepest.__all__)
    for name in torch.optim.__all__:
        ours = getattr(steepest, name)
        assert ours is getattr(torch.optim, name) or issubclass(ours, steepest.Optimizer)


def test_a_class_with_defaults_is_sent_to_torchs_base():
    with pytest.raises(TypeError, match=r"derive .* from torch\.optim\.Optimizer"):
        steepest.Optimizer([table()], {"lr": 0.1})
