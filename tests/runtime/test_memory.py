"""A step reads and writes the right elements, whatever their layout, and nothing else."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import steepest
from steepest.backends.llvm.job import CHUNK
from tests.runtime.twins import ADAM, Twins, assert_near, may_be_unfused, wide
from tests.support import assert_same, make_params, set_grads, train
from tests.table import OPTIMIZERS, Case

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FENCE = 512.0


def fenced(size, device, value=FENCE):
    """A buffer, and a random view at an odd offset in it."""
    buffer = torch.full((size + 70,), value, device=device)
    return buffer, buffer[3 : 3 + size].normal_()


VIEWS = {
    "columns": lambda buffer: buffer.view(8, 12)[:, 2:7],
    "one column": lambda buffer: buffer.view(8, 12)[:, 5],
    "transposed": lambda buffer: buffer[12:84].view(6, 12).t(),
    "odd offset": lambda buffer: buffer[3:40],
}


@may_be_unfused
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_view_steps_like_a_copy_and_leaves_its_surroundings(view, dtype, backend):
    buffer = torch.full((96,), FENCE, device=backend.device, dtype=dtype)
    param = Parameter(VIEWS[view](buffer).normal_())
    twins = Twins([param], backend)
    twins.step()
    twins.step()
    assert_same(VIEWS[view](buffer), param)
    assert (buffer == FENCE).sum() == 96 - param.numel()


def test_a_view_with_gaps_warns_once_and_is_explained(kernel):
    twins = Twins([Parameter(torch.randn(4, 6, device=kernel.device)[:, :3])], kernel)
    with pytest.warns(UserWarning, match="steepest steps parameter 0 .* gaps"):
        twins.step()
    twins.step()
    assert "not fused" in twins.ours.explain()


def channels_last(device):
    return torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)


def test_matching_channels_last_layouts_stay_fused(kernel):
    twins = Twins([Parameter(channels_last(kernel.device))], kernel)
    twins.step([channels_last(kernel.device)])
    assert "not fused" not in twins.ours.explain()


@may_be_unfused
def test_a_gradient_in_another_layout_is_paired_by_index(backend):
    device = backend.device
    twins = Twins([Parameter(channels_last(device))], backend, max_grad_norm=1.0)
    twins.step([channels_last(device)])
    twins.step([channels_last(device).contiguous()])
    twins.step([torch.randn(3, 1, 1, device=device).expand(2, 3, 4, 5)])
    twins.step([torch.randn((), device=device).expand(2, 3, 4, 5)])
    twins.step([channels_last(device)])


@pytest.mark.parametrize("loaded", [True, False])
def test_state_in_another_layout_is_paired_by_index(loaded, backend):
    [param] = params = [Parameter(channels_last(backend.device))]
    twins = Twins(params, backend)
    twins.step()
    if loaded:
        twins.ours.load_state_dict(twins.torchs.state_dict())
    else:
        twins.ours.state[param]["exp_avg"] = twins.ours.state[param]["exp_avg"].contiguous()
    twins.step()


@pytest.mark.parametrize("sizes", [(0, 1, 7, 8, 9, 31, 33, 0), (CHUNK + 1, 0, CHUNK), (0,)], ids=str)
def test_every_element_is_stepped_once_and_none_beyond_the_end(sizes, backend):
    buffers, views = zip(*(fenced(size, backend.device) for size in sizes), strict=True)
    params = [Parameter(view) for view in views]
    twins = Twins(params, backend, max_grad_norm=100.0)
    moments = []
    for param in params:
        buffer, view = fenced(len(param), backend.device)
        twins.ours.state[param]["exp_avg"] = view.zero_()
        twins.ours.state[param]["step"] = 0
        moments.append(buffer)
    for _ in range(2):
        twins.step([fenced(size, backend.device, math.nan)[1] for size in sizes])  # a read too far spoils the norm
    assert all((buffer == FENCE).sum() == 70 for buffer in (*buffers, *moments))
    assert all(twins.ours.state[param]["step"] == 2 for param in params)


@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_zero_dimensional_and_empty_parameters_step_as_in_torch(case, backend):
    shapes = [(0, 3), (), (1, 1), (2, 0)]
    params, copies = make_params(backend.device, shapes=shapes), make_params(dtype=torch.float64, shapes=shapes)
    train(case.ours(params, backend=backend.name), range(3))
    train(case.torchs(copies), range(3))
    for param, other in zip(params, copies, strict=True):
        assert_near(param, other)


@pytest.mark.slow
def test_the_last_of_more_than_two_billion_elements_moves(kernel):
    if kernel.name == "triton" and kernel.device == "cpu":
        pytest.skip("too large for the interpreter")
    param = Parameter(torch.zeros(2**31 + 33, dtype=torch.bfloat16, device=kernel.device))
    param.grad = torch.ones_like(param)
    steepest.SGD([param], lr=0.5, backend=kernel.name).step()
    assert all((part == -0.5).all() for part in param.detach().split(2**26))


def test_one_group_may_mix_dtypes(backend):
    dtypes = [*FLOATS, torch.complex64, torch.complex128, torch.float32]
    params = [Parameter(torch.randn(37, dtype=dtype, device=backend.device)) for dtype in dtypes]
    twins = Twins(params, backend, max_grad_norm=10.0)
    twins.step()
    twins.step()
    expected = [torch.float32 if dtype == torch.float16 else dtype for dtype in dtypes]
    assert [twins.ours.state[param]["exp_avg"].dtype for param in params] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_is_read_in_its_own_dtype(dtype, backend):
    param = Parameter(torch.randn(37, dtype=dtype, device=backend.device))
    twins = Twins([param], backend)
    if hasattr(param, "grad_dtype"):
        param.grad_dtype = None
    for grad_dtype in FLOATS[1:] + FLOATS[:1]:
        values = torch.randn(37, dtype=grad_dtype, device=backend.device)
        param.grad = torch.zeros_like(param)
        param.grad.data = values  # older versions of torch refuse a direct assignment
        twins.copies[0].copy_(param.detach()).grad = wide(values)
        twins.ours.step()
        twins.torchs.step()
        assert_near(param, twins.copies[0])


@may_be_unfused
def test_a_tensor_listed_twice_warns_and_is_stepped_twice_as_in_torch(backend):
    [param], [other] = make_params(backend.device, shapes=[(37,)]), make_params(dtype=torch.float64, shapes=[(37,)])
    with pytest.warns(UserWarning, match="duplicate parameters"):
        ours = ADAM.ours([param, param], backend=backend.name)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        torchs = ADAM.torchs([other, other])
    train(ours, range(2))
    train(torchs, range(2))
    assert_near(param, other)


def test_a_tensor_in_two_groups_is_an_error(backend):
    params = make_params(backend.device)
    with pytest.raises(ValueError, match="more than one parameter group"):
        ADAM.ours([{"params": params}, {"params": params[:1]}], backend=backend.name)


@may_be_unfused
@pytest.mark.parametrize(
    "parts",
    [
        [slice(0, 40), slice(20, 60)],
        [slice(0, 60), slice(5, 10), slice(30, 35)],
        [slice(0, 60), slice(0, 60)],
        [slice(0, 60), slice(0, 60, 2)],
    ],
    ids=["partly", "nested", "wholly", "with gaps"],
)
def test_overlapping_parameters_are_stepped_in_order_as_in_torch(parts, backend):
    case = Case("AdamW", {"lr": 0.1, "weight_decay": 2.0})  # the decay makes the order matter
    buffer = torch.randn(60, device=backend.device)
    expected = wide(buffer)
    train(case.ours([Parameter(buffer[part]) for part in parts], backend=backend.name), range(2))
    train(case.torchs([Parameter(expected[part]) for part in parts]), range(2))
    assert_near(buffer, expected)


def test_an_expanded_parameter_is_an_error(backend):
    param = Parameter(torch.zeros(1, device=backend.device).expand(4))
    with pytest.raises(ValueError, match=r"parameter 0 .* share memory"):
        train(ADAM.ours([param], backend=backend.name), [0])


@may_be_unfused
def test_a_wrapper_subclass_is_stepped_through_its_own_operations(backend):
    halves = [torch.randn(5, device=backend.device) for _ in range(4)]
    expected = [wide(halves[0]), wide(halves[1])]
    expected[0].grad, expected[1].grad = wide(halves[2]), wide(halves[3])
    param = Parameter(TwoTensor(*halves[:2]))
    param.grad = TwoTensor(*halves[2:])
    ours, torchs = ADAM.ours([param], backend=backend.name), ADAM.torchs(expected)
    for _ in range(2):
        ours.step()
        torchs.step()
    assert_near(param.a, expected[0])
    assert_near(param.b, expected[1])


@may_be_unfused
@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view])
def test_a_lazily_conjugated_or_negated_gradient_is_read_by_value(lazy, backend):
    twins = Twins(make_params(backend.device, torch.complex64), backend)
    twins.step()
    twins.step([lazy(torch.randn_like(param)) for param in twins.params])


def test_meta_parameters_step_without_memory():
    params = make_params("meta")
    optimizer = ADAM.ours(params, max_grad_norm=1.0, ema_decay=0.9)
    train(optimizer, range(2))
    assert all(optimizer.state[param]["exp_avg"].is_meta for param in params)


@may_be_unfused
def test_fake_parameters_step_without_memory(backend):
    with FakeTensorMode():
        param = Parameter(torch.ones(1 << 40, device=backend.device))
        param.grad = torch.ones_like(param)
        optimizer = ADAM.ours([param], max_grad_norm=1.0, backend=backend.name)
        optimizer.step()
        optimizer.step()
    assert optimizer.state[param]["exp_avg"].shape == param.shape


def test_gradients_may_switch_between_dense_and_sparse(backend):
    [param] = make_params(backend.device, shapes=[(4, 3)])
    optimizer, expected = steepest.SGD([param], lr=0.5, backend=backend.name), wide(param)
    for sparse in (False, True, False):
        grad = torch.randn_like(param).relu()
        param.grad = grad.to_sparse() if sparse else grad
        optimizer.step()
        expected -= 0.5 * wide(grad)
    assert_near(param, expected)


@st.composite
def layouts(draw, shape):
    """A function from a buffer to a view of `shape`, at any offset, in any order of dimensions, maybe with gaps."""
    strides, extent = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = extent
        extent *= max(shape[dim], 1)
    offset = draw(st.integers(0, 5))
    return lambda buffer: buffer.as_strided(shape, strides, offset)


@may_be_unfused
@given(data=st.data())
@pytest.mark.slow_in_interpreter
def test_any_shapes_strides_and_dtypes_step_like_contiguous_float64(backend, data):
    torch.manual_seed(0)
    buffers, params, grads = [], [], []
    for shape in data.draw(st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=3)):
        layout, dtype = data.draw(layouts(shape)), data.draw(st.sampled_from([*FLOATS, torch.complex64]))
        buffers.append(torch.full((450,), FENCE, dtype=dtype, device=backend.device))
        params.append(Parameter(layout(buffers[-1]).normal_()))
        grads.append(data.draw(st.just(layout) | layouts(shape))(torch.randn_like(buffers[-1])))
    twins = Twins(params, backend, max_grad_norm=2.0)
    twins.step(grads)
    twins.step(grads)
    assert [(buffer != FENCE).sum().item() for buffer in buffers] == [param.numel() for param in params]


@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}], ids=["plain", "options"]
)
def test_a_steady_step_allocates_nothing_of_a_parameters_size(options, kernel):
    if kernel.name == "triton" and kernel.device == "cpu":
        pytest.skip("the interpreter copies its arguments")
    [param] = make_params(kernel.device, shapes=[(CHUNK,)])
    optimizer = ADAM.ours([param], backend=kernel.name, **options)
    train(optimizer, range(2))
    set_grads([param], 2)
    optimizer.set_lr(0.05)

    def largest_allocation(action):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            action()
        sizes = (max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
        return max(sizes, default=0)

    assert largest_allocation(param.clone) >= param.nbytes
    assert largest_allocation(optimizer.step) < param.nbytes / 16
