"""What a sparse step refuses, before it writes anything."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steepest
from steepest.backends.llvm import sort
from steepest.backends.sparse_rows import SparseRows
from steepest.binding.inputs import Inputs, SparseGrad
from steepest.binding.kernels import KernelLauncher
from steepest.binding.launcher import Record, Route, SparseMode
from steepest.compiler.clipping import Clipping
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.runtime import sparse_rows
from steepest.runtime.actions import Actions, Layout
from steepest.state import forms
from tests.compact import assert_identical, snapshot
from tests.sparse.support import ROWS, sparse, table, train
from tests.support import BACKENDS, assert_same
from tests.table import WHOLE


@pytest.mark.filterwarnings("ignore:.*lazy=True is the fast way")
@pytest.mark.parametrize("options", [{}, {"rowwise": True}, {"weight_decay": 0.1}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize(
    "indices", [[[1, ROWS]], [[-1, 2]], [[2**62, 2]], [[1, 1], [0, 7]], [[1, 1], [-1, 0]]], ids=str
)
def test_an_index_outside_the_table_is_an_error(options, indices):
    optimizer = steepest.Adagrad([("users", table()), ("items", param := table())], **options)
    train(optimizer, range(1))
    before, param.grad = snapshot(optimizer), sparse(indices, torch.ones(2, *param.shape[len(indices) :]), param)
    with pytest.raises(IndexError, match="sparse gradient of parameter 'items' has the index"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_an_index_outside_the_table_is_an_error_in_the_pure_function():
    rule, params = steepest.rules.SGD(), {"items": table()}
    grads = {"items": sparse([ROWS], torch.ones(1, 7), params["items"])}
    with pytest.raises(IndexError, match="items"):
        steepest.functional.update(rule, params, grads, steepest.functional.init(rule, params))


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("device", [backend.device for backend in BACKENDS if backend.name == "triton"])
def test_a_gpu_passes_it_over(device, state_dtype):
    """The table lies in the middle of other memory."""
    memory = torch.zeros(3, 600, 7, device=device)
    param, rule = memory[1], steepest.rules.SGD(1.0, momentum=0.9)
    settings = Settings(Pipeline.of(rule, Clipping(skip_nonfinite=True), state_dtype=state_dtype, lazy=True))
    operands = Operands("", param, param, forms.fresh("", param, settings.pipeline))
    grad = sparse([-1, 4, 600, 601, 2**62], torch.ones(5, 7), param)
    found = SparseRows(*sparse_rows.keys_and_order(grad._indices(), (600,)), grad._values())
    inputs, program = Inputs.of([operands], [settings]), settings.for_sparse_rows(operands)
    inputs.sparse[0] = SparseGrad("", grad, found)
    record = Record.of(operands, Route("triton", mode=SparseMode.ROWS), program)
    launcher = KernelLauncher.of({0: record}, inputs, [0, len(settings.hyperparameters)])
    Actions([launcher], Layout([0]), inputs).run(inputs, settings.hyperparameters)
    assert memory.sum().item() == param[4].sum().item() == -7
    assert launcher.norm().item() == pytest.approx(7**0.5)


@given(st.lists(st.integers(1, 2**20), min_size=1, max_size=3), st.integers(0, 5000), st.booleans())
def test_the_native_sort_is_a_stable_one(lengths, count, is_transposed):
    indices = torch.stack([torch.randint(n, (9,))[torch.randint(9, (count,))] for n in lengths], int(is_transposed))
    indices = indices.T if is_transposed else indices
    assert_same(sort.keys_and_order(indices, lengths), list(sparse_rows.keys_and_order(indices, lengths)))


def test_without_lazy_the_error_names_it():
    with pytest.raises(RuntimeError, match=r"AdamW does not support the sparse gradient.*lazy=True"):
        train(steepest.AdamW([table()]), [0])


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in WHOLE), ("AdamW", {"caution": True})], ids=str)
def test_a_rule_that_needs_all_rows_cannot_be_lazy(name, options):
    with pytest.raises(ValueError, match=f"{name} cannot be lazy"):
        getattr(steepest, name)([table()], lazy=True, **options)
    optimizer = getattr(steepest, name)([table()], **options)
    optimizer.param_groups[0]["lazy"] = True
    with pytest.raises(RuntimeError, match="even with lazy=True"):
        train(optimizer, [0])
    assert not optimizer.state


@pytest.mark.parametrize(("name", "lazy"), [("SparseAdam", False), ("AdamW", "very")])
def test_a_value_that_would_not_take_effect_is_refused(name, lazy):
    with pytest.raises(ValueError, match="lazy"):
        getattr(steepest, name)([table()], lazy=lazy)


def test_a_table_whose_memory_was_freed_is_not_stepped():
    optimizer = steepest.SparseAdam([param := table()])
    train(optimizer, range(2))
    optimizer.state[param]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()
