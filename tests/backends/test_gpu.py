"""What only a real GPU can show."""

import contextlib

import pytest
import torch

import steepest
from steepest.runtime import probe, routing
from tests.support import make_params, set_grads, train
from tests.table import MODERN, OPTIMIZERS, WHOLE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPES = [(300, 70), (5,)]
EVERY_OPTION = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def reference(rates, grad_steps):
    """The weights after torch's clipped AdamW in float64."""
    params = make_params("cpu", torch.float64, SHAPES)
    optimizer = torch.optim.AdamW(params)
    for lr, step in zip(rates, grad_steps, strict=True):
        optimizer.param_groups[0]["lr"] = lr
        set_grads(params, step)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
    return params


def assert_matches(params, expected):
    torch.testing.assert_close(params, expected, check_device=False, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_a_step_never_waits_for_the_gpu(case, name):
    params = make_params("cuda", shapes=SHAPES)
    optimizer = case.ours(params, backend=name, lr=torch.tensor(0.1, device="cuda"), **EVERY_OPTION)
    train(optimizer, range(1))
    with never_waiting():
        for missing in (False, True, False):
            params[0].grad = torch.ones_like(params[0])
            params[1].grad = None if missing else torch.ones_like(params[1])
            optimizer.step()
            report, norm = optimizer.last_step, optimizer.grad_norm()
    assert report.grad_norm.item() == norm.item() == pytest.approx(21005**0.5)
    assert ("triton" in optimizer.explain()) == (name == "auto")


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_a_replayed_graph_follows_a_tensor_rate(name):
    params = make_params("cuda", shapes=SHAPES)
    optimizer = steepest.AdamW(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0, backend=name)
    train(optimizer, range(1))
    set_grads(params, 1)
    captured_grads = [param.grad for param in params]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    train(optimizer, [2])  # an ordinary step, with other addresses, disturbs no replay
    for lr in (0.05, 0.2):
        optimizer.set_lr(lr)
        graph.replay()
    assert_matches(params, reference([0.1, 0.1, 0.05, 0.2], [0, 2, 1, 1]))
    norm = torch.cat([grad.flatten() for grad in captured_grads]).norm()
    if name == "auto":
        assert optimizer.last_step.grad_norm.item() == pytest.approx(norm.item())


@pytest.mark.parametrize("case", [case for case in MODERN if case.name in WHOLE and case.name != "SOAP"], ids=str)
def test_a_step_of_several_passes_never_waits_and_can_be_replayed(case):
    params, expected = (make_params("cuda", torch.float64, [(300, 70), (5, 5)]) for _ in range(2))
    optimizer, twin = (case.ours(each, **EVERY_OPTION) for each in (params, expected))
    train(optimizer, [0])
    with never_waiting():
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        graph.replay()
    train(twin, [0] * 4)
    torch.testing.assert_close(params, expected)


def test_the_first_step_cannot_be_captured():
    params = make_params("cuda")
    train(steepest.AdamW(params), range(1))
    optimizer = steepest.AdamW(params)
    with pytest.raises(RuntimeError, match="one ordinary step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    assert not optimizer.state


def test_steps_queue_on_the_current_stream_each_with_its_own_table():
    params = make_params("cuda", shapes=SHAPES)
    optimizer = steepest.AdamW(params, lr=0.1, max_grad_norm=1.0)
    train(optimizer, range(1))
    later = []
    for step in range(1, 5):
        set_grads(params, step)
        later.append([param.grad for param in params])
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # the host runs far ahead, and a launch on another stream would find no gradients
        for step, grads in enumerate(later, 1):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            optimizer.set_lr(0.1 / step)
            optimizer.step()
    side.synchronize()
    assert_matches(params, reference([0.1] + [0.1 / step for step in range(1, 5)], range(5)))


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda:1", "cuda:0")], ids=str)
def test_devices_share_one_norm(devices):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [make_params(device, shapes=SHAPES)[index] for index, device in enumerate(devices)]
    train(steepest.AdamW(params, lr=0.1, max_grad_norm=1.0), range(3))
    assert_matches(params, reference([0.1] * 3, range(3)))


@pytest.mark.parametrize("fused", [None, True])
def test_autocast_with_a_grad_scaler_trains_as_with_torch(fused):
    def run(cls):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(16, 16, device="cuda"), torch.randn(8, 16, device="cuda")
        optimizer = cls(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
        scaler = torch.amp.GradScaler(init_scale=2.0**24)  # the first steps overflow
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            with never_waiting() if fused and cls is steepest.SGD else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
        return model.weight, scaler.get_scale()

    (found, scale), (expected, expected_scale) = run(steepest.SGD), run(torch.optim.SGD)
    assert 2.0**12 < scale == expected_scale < 2.0**24
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_norm_repeats_bit_for_bit():
    params = make_params("cuda", shapes=[(5000, 4099)])
    set_grads(params, 0)
    optimizer = steepest.SGD(params)
    norms = {optimizer.grad_norm().item() for _ in range(20)}
    assert list(norms) == [pytest.approx(params[0].grad.double().norm().item(), rel=1e-12)]


def test_without_triton_auto_warns_once_and_uses_the_torch_back_end(monkeypatch):
    monkeypatch.setattr(routing, "_device_problem", routing._device_problem.__wrapped__)
    monkeypatch.setattr(probe, "triton_problem", lambda *_: "there is no C compiler")
    params = make_params("cuda", shapes=SHAPES)
    with pytest.warns(UserWarning, match="no C compiler") as caught:
        train(steepest.AdamW(params, lr=0.1, max_grad_norm=1.0), range(3))
    assert len(caught) == 1
    assert_matches(params, reference([0.1] * 3, range(3)))


def test_a_checkpoint_moves_between_the_gpu_and_torchs_class():
    params = make_params("cuda", shapes=SHAPES)
    optimizer = steepest.AdamW(params, lr=0.1)
    for step, following in enumerate((torch.optim.AdamW, steepest.AdamW, steepest.AdamW)):
        set_grads(params, step)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        saved, optimizer = optimizer.state_dict(), following(params)
        optimizer.load_state_dict(saved)
    assert_matches(params, reference([0.1] * 3, range(3)))


def test_a_sparse_step_never_waits_and_cannot_be_captured():
    (param,) = make_params("cuda", shapes=[(300, 70)])
    optimizer = steepest.AdamW([param], lazy=True, max_grad_norm=1.0)
    rows, values = torch.tensor([[5, 300, 5]], device="cuda"), torch.ones(3, 70, device="cuda")
    param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=False)
    optimizer.step()
    with never_waiting():
        optimizer.step()
    assert optimizer.last_step.grad_norm.item() == pytest.approx(2 * 70**0.5)
    with pytest.raises(RuntimeError, match="cannot replay"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
