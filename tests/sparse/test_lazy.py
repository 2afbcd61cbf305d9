"""`lazy=True`: a dense step of the rows that were looked up, and nothing else."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steepest
from steepest import ops
from tests.compact import assert_identical, snapshot
from tests.sparse.support import lookups, resumed_and_whole, sparse, step_lazily, table, train
from tests.support import BITWISE, FLOAT64_ROUNDING, make_params, params_of, set_grads
from tests.table import ELEMENTWISE

OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}


def assert_lazy(make, backend, start=table, **which):
    ours, dense = make([start(device=backend.device)], lazy=True, backend=backend.name), make([start()])
    train(ours, range(4), **which)
    for step in range(4):
        step_lazily(dense, lookups(params_of(dense)[0], step, **which))
    found, expected = ({key: x for key, x in snapshot(each).items() if "ema" not in key[1]} for each in (ours, dense))
    assert_close(found, expected, check_device=False, **FLOAT64_ROUNDING)


@pytest.mark.parametrize("case", [case for case in ELEMENTWISE if case.row.lazy], ids=str)
@pytest.mark.slow_in_interpreter
def test_every_elementwise_rule(case, backend):
    assert_lazy(lambda params, **options: case.ours(params, **OPTIONS, **options), backend)


def test_a_complex_table(backend):
    def start(device="cpu"):
        return nn.Parameter(torch.view_as_complex(table(6, device=device).detach().view(-1, 3, 2)))

    assert_lazy(steepest.AdamW, backend, start)


@dataclass(frozen=True)
class Own(steepest.Rule):
    rows: bool = False

    def slots(self):
        return {"trace": steepest.Slot(init=0.5)}

    def update(self, param, grad, state, step):
        trace = 0.5 * state["trace"] + grad / step
        trace = trace / ops.norm(trace, -1) if self.rows else trace
        return (0.9 if param.ndim == 2 else 0.0) * param - trace, {"trace": trace}


@pytest.mark.parametrize(("rows", "sparse_dims"), [(False, 1), (False, 2), (True, 1)])
def test_a_users_rule_sees_the_tables_shape(rows, sparse_dims, backend):
    make = lambda params, **options: steepest.Optimizer(params, Own(rows), **options)  # noqa: E731
    assert_lazy(make, backend, sparse_dims=sparse_dims)


def test_a_rules_own_field_of_that_name_stays_its_own():
    @dataclass(frozen=True)
    class Idle(steepest.Rule):
        lazy: str = "very"

        def update(self, param, grad, state, step):
            return param + len(self.lazy), {}

    optimizer = steepest.Optimizer([param := nn.Parameter(torch.zeros(2, 2))], Idle())
    set_grads([param], 0)
    optimizer.step()
    assert param.tolist() == [[4, 4], [4, 4]]
    with pytest.raises(RuntimeError, match="does not support the sparse"):
        train(optimizer, [0])


def test_dense_and_sparse_gradients_and_none_may_take_turns(backend):
    ours = steepest.AdamW([param := table(device=backend.device)], lazy=True, backend=backend.name)
    dense = steepest.AdamW([other := table()])
    for step, kind in enumerate(["sparse", "dense", None, "sparse", None, "sparse", "dense", "dense", "sparse"]):
        grad = lookups(param, step)
        param.grad = {"sparse": grad, "dense": grad.to_dense(), None: None}[kind]
        ours.step()
        if kind == "sparse":
            step_lazily(dense, grad.cpu())
        elif kind == "dense":
            other.grad = grad.to_dense().cpu()
            dense.step()
    assert_close(snapshot(ours), snapshot(dense), check_device=False, **FLOAT64_ROUNDING)


def test_a_dense_parameter_like_an_earlier_table_is_stepped_whole():
    for is_sparse in True, False, True:
        optimizer = steepest.SGD([param := table()], lr=1.0, weight_decay=1.0, lazy=True)
        grad = sparse([3], torch.zeros(1, 7), param)
        param.grad = grad if is_sparse else grad.to_dense()
        optimizer.step()
        assert (param == 0).sum() == (7 if is_sparse else param.numel())


@pytest.mark.filterwarnings("ignore:.*lazy=True is the fast way")
def test_it_may_differ_by_group_and_change_on_the_way():
    lazy, eager = table(), table()
    optimizer = steepest.SGD([{"params": [lazy], "lazy": True}, {"params": [eager]}], lr=0.5, weight_decay=1.0)
    for is_lazy, expected in (True, 1.0), (False, 0.5), (True, 0.5):
        optimizer.param_groups[0]["lazy"] = is_lazy
        lazy.grad, eager.grad = (sparse([0], torch.ones(1, 7), lazy) for _ in range(2))
        optimizer.step()
        assert_close(lazy[1:], expected * table()[1:], **BITWISE)
    assert_close(eager[1:], table()[1:] / 8, **BITWISE)


def test_groups_may_be_added_and_removed_between_steps():
    first, second, dense = table(), table(), steepest.Lion([table()], weight_decay=0.1)
    optimizer = steepest.Lion([first], weight_decay=0.1, lazy=True)
    train(optimizer, [0])
    optimizer.add_param_group({"params": [second]})
    train(optimizer, [0])
    del optimizer.param_groups[0]
    train(optimizer, [1])
    for step in range(2):
        step_lazily(dense, lookups(second, step))
    assert_close(second, params_of(dense)[0], **FLOAT64_ROUNDING)


def test_tables_that_share_memory_go_in_turn():
    first = table()
    optimizer = steepest.SGD([first, nn.Parameter(first.detach())], lr=1.0)
    with pytest.warns(UserWarning, match="shares memory"):
        train(optimizer, range(1))
    assert_close(first, table() - 2 * lookups(first, 0).to_dense())


@pytest.mark.parametrize("options", [{}, {"rowwise": True}], ids=str)
def test_a_skipped_step_changes_nothing(options, backend):
    """Each lookup is finite, and their sum is not."""
    param = table(dtype=torch.float32, device=backend.device)
    optimizer = steepest.Adagrad([param], lazy=True, backend=backend.name, **OPTIONS, **options)
    train(optimizer, range(2))
    before, param.grad = snapshot(optimizer), sparse([3, 1, 3], torch.full((3, 7), 3e38), param)
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("options", [{}, {"rowwise": True}, {"fused": None}], ids=str)
def test_under_a_grad_scaler(options):
    optimizers = [steepest.Adagrad([table(dtype=torch.float32)], **{"fused": True} | options) for _ in range(2)]
    scaler = torch.amp.GradScaler("cpu")
    for factor in 1.0, float("inf"), 2.0:
        for optimizer, scale in zip(optimizers, (scaler.scale, lambda loss: loss), strict=True):
            optimizer.zero_grad()
            rows = nn.functional.embedding(torch.tensor([1, 5, 1]), params_of(optimizer)[0], sparse=True)
            scale(factor * rows.sin().sum()).backward()
        scaler.step(optimizers[0])
        scaler.update()
        if factor < 3:
            optimizers[1].step()
    assert_close(*map(snapshot, optimizers))


def test_weights_that_are_loaded_after_a_step_at_rate_0_are_those_averaged():
    """As torch.distributed.checkpoint does. The rows that are never looked up must not go back to the old weights."""
    optimizer = steepest.AdamW([param := table()], lr=0.0, lazy=True, ema_decay=0.9)
    train(optimizer, [0])
    param.detach().fill_(5.0)
    optimizer.param_groups[0]["lr"] = 1e-3
    train(optimizer, range(2), count=2)
    with optimizer.ema_weights():
        assert_close(param, torch.full_like(param, 5.0), rtol=0, atol=0.01)


def test_schedule_free_cannot_be_lazy_however_it_is_asked():
    with pytest.raises(ValueError, match="ScheduleFreeAdamW cannot be lazy"):
        steepest.ScheduleFreeAdamW([table()], lazy=True)
    optimizer = steepest.ScheduleFreeAdamW([table()])
    optimizer.param_groups[0]["lazy"] = True  # as from a checkpoint, which goes on with dense gradients
    with pytest.raises(RuntimeError, match="Use a dense one"):
        train(optimizer, [0])
    assert not optimizer.state


def test_it_is_a_key_only_where_it_is_on_and_comes_back_from_a_checkpoint():
    assert "lazy" not in steepest.AdamW([table()], lazy=False).param_groups[0]
    second, whole = resumed_and_whole(lambda: steepest.AdamW([table()], lazy=True), steepest.AdamW)
    assert_identical(snapshot(second), snapshot(whole))


def test_a_checkpoint_without_it_leaves_each_group_as_it_is():
    def groups(**lazy):
        return [{"params": [table()], **lazy}, {"params": [table()]}]

    optimizer = steepest.AdamW(groups(lazy=True))
    optimizer.load_state_dict(torch.optim.AdamW(groups()).state_dict())
    assert [group.get("lazy") for group in optimizer.param_groups] == [True, None]


def test_muon_gives_a_sparse_embedding_to_lazy_adamw():
    model = nn.Sequential(nn.Embedding(20, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 3))
    before, optimizer = model[0].weight.detach().clone(), steepest.Muon(model, lazy=True)
    model(torch.tensor([4, 2])).sum().backward()
    optimizer.step()
    assert (model[0].weight != before).any(1).nonzero().flatten().tolist() == [2, 4]


def test_the_result_is_the_same_on_any_number_of_threads():
    threads, found = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            optimizer = steepest.AdamW(make_params(shapes=[(900, 40)]), lazy=True, state_dtype=torch.int8, **OPTIONS)
            train(optimizer, range(3), count=3000)
            found.append(snapshot(optimizer))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*found)


@pytest.mark.parametrize("options", [{"lazy": True, "weight_decay": 0.1}, {"weight_decay": 0.1}, {}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lazy=True is the fast way")
def test_autograd_follows_a_differentiable_step(options):
    def stepped(start, values):
        optimizer = steepest.SGD([param := start.clone()], lr=0.1, differentiable=True, **options)
        for _ in range(2):
            param.grad = sparse([2, 0, 2], values * param[:3].clone(), param)
            optimizer.step()
        return param

    assert torch.autograd.gradcheck(stepped, (table(2, rows=4), table(2, rows=3)))


def test_after_a_skipped_first_step_every_row_starts_from_the_rate_as_it_is_then():
    optimizer = steepest.Rprop([param := table()], lr=1e-5, lazy=True, skip_nonfinite=True)
    for lr, row, value in (1e-5, 0, float("inf")), (0.1, 1, 1.0), (0.1, 2, 1.0):
        optimizer.param_groups[0]["lr"], param.grad = lr, sparse([row], torch.full((1, 7), value), param)
        optimizer.step()
    assert (table() - param)[:4, 0].tolist() == pytest.approx([0, 0.1, 0.1, 0])


def test_an_average_that_is_zeroed_in_place_starts_again():
    optimizer = steepest.SGD([param := table()], lazy=True, ema_decay=0.5)
    train(optimizer, range(2))
    for value in optimizer.state[param].values():
        value.zero_()
    train(optimizer, [2])
    assert_close(optimizer.state[param]["ema"], param.detach(), rtol=0, atol=0.01)
