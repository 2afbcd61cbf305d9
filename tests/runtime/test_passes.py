"""What a step with reductions costs: its memory, its passes and its launches. And that threads do not show."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steepest
from steepest.trace.graph import Level
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.support import make_params, program_of, train
from tests.table import MODERN, Case

REDUCING = [case for case in MODERN if case.name in ("LAMB", "LARS", "Adafactor", "Prodigy")]
REDUCING.append(Case("AdamW", {"caution": True}))
each_rule = pytest.mark.parametrize("case", REDUCING, ids=lambda case: case.name)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_steady_step_allocates_nothing_of_a_parameters_size(case, dtype):
    optimizer = case.ours(make_params(dtype=dtype, shapes=[(600, 500), (64, 32, 3, 3), (500,)]), max_grad_norm=1.0)
    train(optimizer, range(2))
    assert peak_bytes(optimizer.step) < 2000


@pytest.mark.parametrize("shape", [(600, 500), (600, 500, 1, 1), (10, 30_000)], ids=str)
def test_what_adafactor_keeps_between_passes_is_as_small_as_its_rows_and_columns(shape):
    params = make_params(shapes=[shape] * 8)
    optimizer = steepest.Adafactor(params)
    train(optimizer, [0])
    state = sum(value.nbytes for each in optimizer.state.values() for value in each.values())
    twin = steepest.Adafactor(params)
    assert peak_bytes(twin.step) < state + 64 * (shape[0] + shape[1])


@each_rule
def test_any_number_of_threads_gives_the_same_bits(case):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            params = make_params(shapes=[(701, 803), (7,), (3, 90_001), (70, 41, 3, 3), *[(9, 33)] * 200])
            optimizer = case.ours(params, max_grad_norm=1.0)
            train(optimizer, range(3))
            results.append(snapshot(optimizer))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert_identical(results[0], other)


@pytest.mark.parametrize(
    ("name", "passes"), [("AdamW", 1), ("LAMB", 2), ("LARS", 2), ("Prodigy", 2), ("Adafactor", 3), ("Muon", 2)]
)
def test_the_tracer_finds_the_fewest_passes_over_the_elements(name, passes):
    program = program_of(Case(name, {}), shape=(8, 8))
    assert [one.domain for one in program.passes].count(Level.ELEMENT) == passes


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@each_rule
def test_launches_and_tensor_operations_do_not_grow_with_the_number_of_tensors(case, kernel):
    from steepest.backends.triton.launcher import Launcher

    def cost(layers):
        shapes = [shape for layer in range(layers) for shape in [(3 + layer, 5), (4 + layer,)]]
        params = make_params(kernel.device, shapes=shapes)
        optimizer = case.ours([{"params": params[:2]}, {"params": params[2:]}], backend=kernel.name)
        train(optimizer, [0])
        with mock.patch.object(Launcher, "_launch", autospec=True) as launch, Counting() as operations:
            optimizer.step()
        return sum(len(call.args[1]) for call in launch.call_args_list), operations.count

    few = cost(2)
    assert few == cost(6)
    assert (0 < few[0] < 30) if kernel.name == "triton" else few[0] == 0
