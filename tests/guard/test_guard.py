"""The scan of tensors between steps, compiled and in Python: it notices every change, and follows every move."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steepest
from steepest.binding.inputs import Inputs
from steepest.compiler.operands import Operands
from steepest.guard import trust
from steepest.guard.guard import Guard
from steepest.internals import tensor_fields
from steepest.tensors import layout
from tests.support import make_params, set_grads, train

CPU = torch.device("cpu")


def guard_with(scan):
    (guard := Guard(1)).use(scan)
    return guard


@pytest.fixture(params=["compiled", "python"])
def scan(request):
    return trust.compiled_scan(CPU) if request.param == "compiled" else None


def test_the_compiled_scan_passes_its_trial_with_this_torch():
    assert trust.compiled_scan(CPU) is not None


@pytest.mark.parametrize(
    ("version", "switch", "is_compiled"), [("2.14.1+cpu", "", True), ("2.14.0", "0", False), ("2.99.0", " 1", True)]
)
def test_the_switch_decides_without_a_warning(version, switch, is_compiled, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv(trust.SWITCH, switch)
    assert (trust.compiled_scan.__wrapped__(CPU) is not None) == is_compiled


def test_an_untested_torch_is_not_read_and_a_wrong_switch_is_an_error(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setattr(trust, "_compiled", None)
    monkeypatch.delenv(trust.SWITCH)
    with pytest.warns(UserWarning, match=r"untested with torch 2\.99\.0; STEEPEST_COMPILED_SCAN=1"):
        assert trust.compiled_scan.__wrapped__(CPU) is None
    monkeypatch.setenv(trust.SWITCH, "off")
    with pytest.raises(ValueError, match="STEEPEST_COMPILED_SCAN must be 0 or 1"):
        trust.compiled_scan.__wrapped__(CPU)


def test_a_device_that_fails_its_trial_takes_the_whole_plan_to_python(monkeypatch):
    params, expected = make_params(), make_params()
    ours, theirs = steepest.Adam(params), torch.optim.Adam(expected)
    for step in range(4):
        if step == 1:  # as if the second parameter were the first on another device
            monkeypatch.setattr(trust, "compiled_scan", lambda device: None)
            ours._stepper.plan._devices.clear()
        for optimizer, own in (ours, params), (theirs, expected):
            set_grads(own[: 1 + step], step)
            optimizer.step()
    assert ours._stepper.plan._guard._in_python.keys() == {0, 1}
    assert_close(params, expected)


def freed(tensor, size):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "dtype": lambda x: x.int(),
    "device": lambda x: x.to("meta"),
    "size": lambda x: x[..., :1],
    "strides": lambda x: x.mT,
    "ndim": lambda x: x[None],
    "negated": torch._neg_view,
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape),
    "functional": torch._to_functional_tensor,
    "batched": lambda x: torch._C._functorch._add_batch_dim(x[None], 0, 1),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: x.as_subclass(Subclass),
    "freed": lambda x: freed(x, 0),
    "shrunk": lambda x: freed(x, x.nbytes - 1),
    "no tensor": lambda x: 1.0,
}


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 1, 1, 1, 3, 3)], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_any_tensor_is_noticed_and_a_move_is_followed(scan, change, shape):
    def inputs(grad, param, moment):
        return Inputs([param], [grad], [param], [{"moment": moment}])

    tensors, guard = [torch.ones(shape) for _ in range(3)], guard_with(scan)
    guard.learn({0: Operands("", tensors[1], tensors[0], {"moment": tensors[2]})}, inputs(*tensors))
    for index in range(3):
        changed = [CHANGES[change](tensor) if own == index else tensor for own, tensor in enumerate(tensors)]
        assert guard.changed(inputs(*changed)) == [0]
        assert guard.grad_addresses[0] == 0
        guard.has_moved()
        tensors[index] = torch.ones(tensors[index].numel() + 1)[1:].view(shape)
        assert guard.changed(inputs(*tensors)) == []
        assert [guard.grad_addresses[0], *guard.addresses[0, :2]] == [tensor.data_ptr() for tensor in tensors]
        assert guard.has_moved() == (index > 0)


def test_another_owner_another_key_or_another_mapping_is_noticed(scan):
    param, guard = torch.ones(2), guard_with(scan)
    state = {"moment": torch.ones(2)}
    guard.learn({0: Operands("", param, param, state)}, Inputs([param], [param], [param], [state]))
    others = [([], []), ([param.clone()], [state]), ([param], [{}]), ([param], [state | {"x": 1}]), ([param], [None])]
    for owners, states in others:
        assert guard.changed(Inputs([param], [param], owners, states)) == [0]


def test_a_copy_on_write_clone_of_the_weights_keeps_its_values(backend):
    params = make_params(backend.device)
    optimizer = steepest.SGD(params, lr=1, backend=backend.name)
    train(optimizer, range(2))
    expected, lazy = params[0].detach().clone(), torch._lazy_clone(params[0].detach())
    train(optimizer, [2])
    assert torch.equal(lazy, expected)
    assert_close(params[0], expected - params[0].grad)


def unknown_layout(find):
    raise LookupError("torch lays a tensor out in an unknown way")


def wrong_field(name):
    return lambda find: find()._replace(**{name: find().ndim})


@pytest.mark.parametrize(
    "broken", [unknown_layout, *map(wrong_field, ["offset", "dtype_and_device"])], ids=["unknown", "offset", "dtype"]
)
def test_with_a_torch_that_cannot_be_read_the_step_warns_and_is_still_right(kernel, broken, monkeypatch):
    find, params, expected = tensor_fields.find, make_params(kernel.device), make_params()
    monkeypatch.setattr(tensor_fields, "find", lambda: broken(find))
    monkeypatch.setattr(trust, "_compiled", trust._compiled.__wrapped__)
    with pytest.warns(UserWarning, match="checks tensors in Python"):
        assert trust.compiled_scan.__wrapped__(CPU) is None
    monkeypatch.setattr(trust, "compiled_scan", lambda device: None)
    ours, theirs = steepest.Adam(params, backend=kernel.name), torch.optim.Adam(expected)
    for step in range(4):
        for optimizer, own in ((ours, params), (theirs, expected)):
            set_grads(own, step)
            own[step % 2].grad, own[0].data = None, own[0].data.clone()
            optimizer.step()
    assert_close(params, expected, check_device=False)
    params[0].grad.data = params[0].grad[:2]
    with pytest.raises(ValueError, match="parameter 0"):
        ours.step()


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
def test_parameters_that_share_memory_are_noticed_when_they_first_meet_and_when_they_part(kernel):
    buffer = torch.zeros(8, device=kernel.device)
    first, second = buffer[:6], buffer[2:]
    optimizer = steepest.SGD([first, second], lr=1, backend=kernel.name)
    for active in ([first], [second], [first, second]):
        optimizer.zero_grad()
        for param in active:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert buffer.tolist() == [-2, -2, -4, -4, -4, -4, -2, -2]
    assert "shares memory" in optimizer.explain()
    second.data = second.clone()
    optimizer.step()
    assert "not fused" not in optimizer.explain()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 8)), min_size=1, max_size=6))
def test_overlaps_finds_just_the_rows_whose_spans_meet(spans):
    addresses, extents = np.array(spans).T[:, :, None]
    pairs = itertools.permutations(enumerate(spans), 2)
    expected = {i for (i, (a, n)), (_, (b, m)) in pairs if a and b and a < b + m and b < a + n}
    assert {row for pair in layout.overlaps(addresses, extents) for row in pair} == expected


def test_a_new_parameter_inherits_no_address_from_the_one_whose_row_it_takes(kernel):
    large, small, other = (torch.zeros(size, device=kernel.device) for size in (4096, 3, 3))
    optimizer = steepest.Adam([large, other], state_dtype=torch.int8, backend=kernel.name)
    train(optimizer, [0])
    small.data = optimizer.state.pop(large)["exp_avg_sq_scales"][:3]  # as the allocator may have it
    optimizer.param_groups[0]["params"][0] = small
    train(optimizer, [1])
    assert "not fused" not in optimizer.explain()
