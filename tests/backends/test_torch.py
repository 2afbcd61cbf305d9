"""The torch back end, which steps many tensors at once."""

import math
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import steepest
from steepest import internals, ops
from steepest.backends.torch import norms as torch_backend
from steepest.backends.torch import pieces
from steepest.tensors import devices
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.interrupting import interrupted
from tests.support import make_params, set_grads, train
from tests.table import ELEMENTWISE

LAYER = [(96, 32), (96,), (32, 32), (32,), (128, 32), (128,), (32, 128), *[(32,)] * 5]  # of a transformer
OPTIONS = {"max_grad_norm": 1.0, "ema_decay": 0.9, "backend": "torch"}


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.from_host, self.device_dtypes = [], [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        tensors = [x for x in _pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        self.device_dtypes |= {x.dtype for x in tensors if not x.is_cpu}
        if len({x.device for x in tensors}) > 1:
            self.from_host.append(function.__name__)
        return result


def second_step(params, cls=steepest.AdamW, **options):
    optimizer = cls(params, **OPTIONS | options)
    train(optimizer, [0])
    with Dispatched() as seen:
        optimizer.step()
    return seen


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_144_tensors_clipped_and_averaged_take_at_most_140_operations_and_no_read(device):
    names = second_step(make_params(device, shapes=LAYER * 12)).names
    assert len(names) <= 140
    assert not any(name.startswith("_local_scalar_dense") for name in names)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float32, {"state_dtype": "int4", "clip_by": "tensor", "skip_nonfinite": True})],
    ids=str,
)
def test_more_tensors_take_no_more_operations(dtype, options):
    few, many = (second_step(make_params("meta", dtype, LAYER * layers), **options).names for layers in (2, 20))
    assert few == many


@pytest.mark.parametrize("cls", [steepest.Adafactor, steepest.LAMB, steepest.Prodigy, steepest.Muon])
def test_nor_do_they_with_reductions(cls):
    few, many = (second_step(make_params(shapes=[(8, 4), (4, 4)] * count), cls).names for count in (2, 20))
    assert few == many


@pytest.mark.parametrize("name", ["Adafactor", "LAMB", "LARS", "Prodigy", "NorMuon"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {"clip_by": "tensor"}),
        (torch.bfloat16, {"state_dtype": "int8"}),
        (torch.float32, {"state_dtype": "int4"}),
    ],
    ids=str,
)
def test_a_stack_steps_as_its_parameters_do_one_by_one(name, dtype, options, monkeypatch):
    found = []
    for is_stacked in True, False:
        monkeypatch.setattr("steepest.binding.tensors._can_join", lambda *_, is_stacked=is_stacked: is_stacked)
        params = make_params(dtype=dtype, shapes=[(65, 67)] * 3 + [(2, 3)] * 2)
        optimizer = getattr(steepest, name)(params, skip_nonfinite=True, **OPTIONS | options)
        for step in range(3):
            set_grads(params, step)
            params[step].grad = None
            optimizer.step()
        found.append(snapshot(optimizer))
    for key, expected in found[1].items():
        differs = ~torch.isclose(found[0][key].double(), expected.double(), rtol=1e-3, atol=1e-6)
        assert differs.sum() <= (0 if dtype == torch.float64 else 0.02 * differs.numel()), key


@pytest.mark.parametrize("cls", [steepest.AdamW, steepest.LAMB])
def test_a_rate_that_is_a_tensor_on_the_cpu_is_not_copied_to_the_device(cls):
    """A CUDA graph would refuse that."""
    assert second_step(make_params("meta"), cls, lr=torch.tensor(0.1)).from_host == []


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PACK", 12_288)
    monkeypatch.setattr(pieces, "_LARGEST_PACKED", {"cpu": 6000})
    monkeypatch.setattr(pieces, "_SLICE", {"cpu": 4096})


shapes = st.lists(
    st.sampled_from([(), (0,), (3,), (256,), (65, 65), (64, 70), (77, 79), (8192,)]), min_size=1, max_size=6
)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, None), (torch.bfloat16, "int8"), (torch.float32, "int4")], ids=str
)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shapes=shapes, is_turned=st.booleans())
def test_packs_and_slices_step_as_the_kernels_do(dtype, state_dtype, shapes, is_turned):
    """Some tensors miss a step, so their counts differ."""
    starts, found = make_params(dtype=dtype, shapes=shapes), []
    for backend in ("torch", "llvm"):
        is_free = is_turned and state_dtype  # only beside codes is the noise the same in every layout
        params = [(x.mT.contiguous().mT if is_free and x.ndim == 2 else x).detach().clone() for x in starts]
        optimizer = steepest.AdamW(params, lr=0.1, state_dtype=state_dtype, **OPTIONS | {"backend": backend})
        generator = torch.Generator().manual_seed(0)
        for step in range(3):
            for index, param in enumerate(params):
                grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))
                param.grad = None if step == 1 and index % 2 else grad
            optimizer.step()
        found.append(snapshot(optimizer))
    for key, expected in found[1].items():
        differs = ~torch.isclose(found[0][key].double(), expected.double(), rtol=1e-3, atol=1e-6)
        assert differs.sum() <= (0.02 * differs.numel() if state_dtype else 0), key  # a last place may tip a rounding


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("case", ELEMENTWISE, ids=str)
def test_every_rule_steps_in_packs_and_slices_as_on_the_kernels(case):
    sides = [make_params(dtype=torch.float64, shapes=[(9000,), (5, 7), (3,)]) for _ in range(2)]
    for params, backend in zip(sides, ("torch", "llvm"), strict=True):
        train(case.ours(params, **OPTIONS | {"backend": backend}), range(3))
    assert_close(*sides, rtol=1e-12, atol=1e-12)


@dataclass(frozen=True)
class Swapping(steepest.Rule):
    """Hands values on unchanged, reads them after their successors are known, and leaves all to the host."""

    lr: float = 0.5
    huge: float = 1e300

    def slots(self):
        return {"a": steepest.Slot(init=1.0), "b": steepest.Slot(init=2.0), "c": steepest.Slot(), "d": steepest.Slot()}

    def update(self, param, grad, state, step):
        moved, chosen = param - self.lr * grad, ops.sqrt(ops.where(self.lr > 0, self.lr, grad))
        late = ops.tanh(param + self.huge * grad) + state["a"] * chosen
        return moved, {
            "a": state["b"],
            "b": state["a"],
            "c": moved,
            "d": late + param * grad + 1 / (self.lr - 0.5 + step),
        }


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_its_own_gradient", [False, True])
def test_writing_in_place_overwrites_nothing_that_is_still_needed(count, is_its_own_gradient):
    found = []
    for backend in ("torch", "llvm"):
        params = make_params(shapes=[(5,)] * count)
        optimizer = steepest.Optimizer(params, Swapping(), backend=backend)
        for step in range(3):
            set_grads(params, step)
            params[0].grad = params[0].detach() if is_its_own_gradient else params[0].grad
            optimizer.step()
        found.append(snapshot(optimizer))
    assert_close(*found)


@pytest.mark.usefixtures("small_pieces")
def test_an_interrupt_at_any_line_steps_all_of_a_batch_or_none():
    def start():
        train(optimizer := steepest.Adam(make_params(shapes=[(6001,), (3,), (2,)]), backend="torch"), [0])
        return optimizer

    before, whole = snapshot(start()), start()
    whole.step()
    line, outcomes = 0, set()
    while interrupted((optimizer := start()).step, line := line + 7):
        outcomes.add(is_stepped := snapshot(optimizer)[0, "step"].item() == 2)
        assert_identical(snapshot(optimizer), snapshot(whole) if is_stepped else before)
    assert outcomes == {False, True}


def test_the_temporaries_of_a_large_tensor_are_bounded():
    (param,) = make_params(shapes=[(1 << 23,)])
    train(optimizer := steepest.AdamW([param], backend="torch"), [0])
    assert peak_bytes(optimizer.step) < param.nbytes / 8


def without_float64(monkeypatch):
    """As on MPS."""
    original = devices.widest_float
    for name, module in list(sys.modules.items()):
        if name.startswith("steepest.") and vars(module).get("widest_float") is original:
            monkeypatch.setattr(module, "widest_float", lambda device: torch.float32)


@pytest.mark.parametrize("cls", [steepest.AdamW, steepest.LAMB])
def test_without_float64_a_step_makes_none_and_follows_one_that_has_it(monkeypatch, cls):
    expected, found = make_params(dtype=torch.float64), make_params()
    train(cls(expected, lr=0.1, **OPTIONS), range(3))
    without_float64(monkeypatch)
    train(cls(found, lr=0.1, **OPTIONS), range(3))
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert torch.float64 not in second_step(make_params("meta"), cls).device_dtypes


def test_without_float64_a_norm_still_does_not_overflow(monkeypatch):
    without_float64(monkeypatch)
    with torch.no_grad():
        norms = torch_backend.tensor_norms([torch.full((100,), size) for size in (3.0, 3e30, math.inf)])
    assert_close(torch.stack(norms), torch.tensor([30, 3e31, math.inf]))


def test_set_lr_reads_no_rate_of_a_device_and_keeps_their_ratios(monkeypatch):
    optimizer = steepest.SGD([{"params": [x], "lr": lr} for x, lr in zip(make_params(), (0.4, 0.1), strict=True)])
    for group in optimizer.param_groups:
        group["lr"] = torch.empty((), device="meta")  # which cannot be read
    optimizer.set_lr(0.2)

    monkeypatch.setattr("steepest.settings.learning_rates._is_on_a_device", lambda rate: isinstance(rate, torch.Tensor))
    for before, expected in [((0.1, 0.5), [0.04, 0.2]), ((0.0, 0.0), [0.2, 0.05])]:
        for group, rate in zip(optimizer.param_groups, rates := torch.tensor(before), strict=True):
            group["lr"] = rate
        optimizer.set_lr(0.2)
        assert rates.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_step_is_the_same_under_autocast(dtype):
    sides = [steepest.AdamW(make_params(dtype=dtype), backend="torch") for _ in range(2)]
    train(sides[0], [0])
    with torch.autocast("cpu", torch.bfloat16 if dtype == torch.float16 else torch.float16):
        train(sides[1], [0])
    assert_identical(*map(snapshot, sides))


@pytest.mark.parametrize("cls", [steepest.AdamW, steepest.LAMB])
def test_each_list_that_is_copied_has_one_dtype_as_a_gpu_needs_for_one_launch(cls, monkeypatch):
    lists, copy = [], internals.foreach_copy_
    monkeypatch.setattr(internals, "foreach_copy_", lambda *pair: (lists.append(pair), copy(*pair)))
    params = make_params(dtype=torch.bfloat16, shapes=[(64, 64)] * 3)
    train(cls(params, backend="torch", state_dtype="int8", ema_decay=0.9), range(2))
    dtypes = [{tensor.dtype for tensor in (*targets, *sources)} for targets, sources in lists]
    assert {torch.float64} in dtypes
    assert {len(each) for each in dtypes} == {1}
