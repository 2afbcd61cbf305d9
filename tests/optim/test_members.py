"""What our optimizers have beyond torch's: members, and the arguments that all of them take."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.support import BITWISE, MATRICES, make_params, set_grads, train
from tests.table import MODERN, OPTIMIZERS


def with_rates(*rates):
    params = make_params(shapes=[(2,)] * len(rates))
    return steepest.SGD([{"params": [param], "lr": lr} for param, lr in zip(params, rates, strict=True)])


def rates_of(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def with_grads(*grads, device="cpu"):
    params = [torch.zeros(2, device=device, requires_grad=True) for _ in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.tensor(grad, device=device)
    return params


def test_lr_is_the_largest_current_rate_and_read_only():
    optimizer = with_rates(0.25, torch.tensor(0.5))
    assert (optimizer.lr, type(optimizer.lr)) == (0.5, float)
    optimizer.param_groups[0]["lr"] = 2
    assert optimizer.lr == 2
    with pytest.raises(AttributeError):
        optimizer.lr = 1.0


@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "tensor"])
def test_set_lr_keeps_the_ratios_through_zero_and_a_resume(kind):
    optimizer, resumed = with_rates(*map(kind, (0.125, 0.5, 0.0))), with_rates(1, 1, 1)
    optimizer.set_lr(2)
    assert rates_of(optimizer) == [0.5, 2, 0]
    optimizer.set_lr(0)
    optimizer.set_lr(0)
    assert rates_of(optimizer) == [0, 0, 0]
    resumed.load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed):
        each.set_lr(4)
        assert rates_of(each) == [1, 4, 0]


def test_set_lr_takes_the_ratios_as_they_are_now():
    optimizer = with_rates(1, 1)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.set_lr(4)
    assert rates_of(optimizer) == [2, 4]


def test_set_lr_finds_the_ratios_in_torchs_checkpoint_at_the_start_of_a_warmup():
    theirs = torch.optim.SGD(with_rates(1, 4).param_groups)
    torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: step)
    saved = theirs.state_dict()
    saved["param_groups"] = [
        {key: group[key] for key in ("params", "lr", "initial_lr", "nesterov")} for group in saved["param_groups"]
    ]
    optimizer = with_rates(1, 1)
    optimizer.load_state_dict(saved)
    optimizer.set_lr(2)
    assert rates_of(optimizer) == [0.5, 2]


def test_set_lr_raises_rates_that_were_always_zero():
    optimizer = with_rates(0, 0)
    optimizer.set_lr(2)
    assert rates_of(optimizer) == [2, 2]


def test_set_lr_writes_into_a_tensor_rate_and_the_next_step_follows(backend):
    lr, params = torch.tensor(1.0, device=backend.device), with_grads([1.0, 2.0], [1.0, 2.0], device=backend.device)
    optimizer = steepest.SGD([{"params": [param]} for param in params], lr=lr, backend=backend.name)
    optimizer.step()
    optimizer.set_lr(0.5)
    optimizer.step()
    assert lr.item() == 0.5
    assert [param.tolist() for param in params] == [[-1.5, -3]] * 2


@pytest.mark.parametrize("lr", [-1.0, math.nan, math.inf, "1"])
def test_set_lr_refuses_a_bad_rate(lr):
    optimizer = with_rates(1, 2)
    with pytest.raises(ValueError, match=f"lr .*{lr}"):
        optimizer.set_lr(lr)
    assert rates_of(optimizer) == [1, 2]


def test_a_scheduler_overrides_set_lr():
    optimizer = with_rates(1, 2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    optimizer.set_lr(100)
    optimizer.step()
    scheduler.step()
    assert rates_of(optimizer) == [0.5, 1]


def test_grad_norm_spans_groups_and_dtypes_and_leaves_out_missing_gradients(backend):
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
    groups = [make_params(backend.device, dtype) for dtype in dtypes]
    params = [group[0] for group in groups]
    set_grads(params, 0)
    norm = steepest.SGD([{"params": group} for group in groups], backend=backend.name).grad_norm()
    assert norm.shape == ()
    assert norm.item() == pytest.approx(math.hypot(*(abs(x) for p in params for x in p.grad.flatten().tolist())))


def test_grad_norm_counts_elements_not_memory():
    params = with_grads(None, None, None)
    optimizer = steepest.SGD(params)
    assert optimizer.grad_norm().item() == 0
    params[0].grad = torch.tensor(1.0).expand(2)
    params[1].grad = torch.tensor([2.0, 100.0, 3.0])[::2]
    params[2].grad = torch.sparse_coo_tensor([[1, 1]], [3.0, 4.0], (2,), check_invariants=True)
    assert optimizer.grad_norm().item() == pytest.approx(8)


@pytest.mark.parametrize("c", [0.5, torch.tensor(0.5), torch.tensor([0.5], dtype=torch.float64)], ids=str)
def test_scale_grads_multiplies_each_gradient_once_in_place(c):
    params = with_grads([2.0, 4.0], None, None)
    grad = params[1].grad = params[0].grad
    steepest.SGD(params).scale_grads(c)
    assert params[0].grad is grad
    assert (grad.tolist(), params[2].grad) == ([1, 2], None)


def test_last_step_has_no_norm_unless_an_option_needed_it(backend):
    optimizer = steepest.SGD(with_grads([3.0, 4.0], device=backend.device), backend=backend.name)
    for _ in range(2):
        report = optimizer.last_step
        assert (report.grad_norm, report.clipped.item(), report.skipped.item()) == (None, False, False)
        optimizer.step()


def test_last_step_reports_each_step_and_a_kept_report_stays(backend):
    (param,) = with_grads([0.0, 0.0], device=backend.device)
    optimizer, reports = steepest.SGD([param], max_grad_norm=6, skip_nonfinite=True, backend=backend.name), []
    for grad in ([6.0, 8.0], [math.inf, 0.0], [3.0, 4.0], None):
        param.grad = grad and torch.tensor(grad, device=backend.device)
        optimizer.step()
        reports.append(optimizer.last_step)
    found = [(report.grad_norm.tolist(), report.clipped.tolist(), report.skipped.tolist()) for report in reports]
    assert found == [(10, True, False), (math.inf, False, True), (5, False, False), (0, False, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ema_weights_lends_the_average_and_gives_the_weights_back(backend, dtype):
    params = make_params(backend.device, dtype)
    optimizer = steepest.SGD(params, lr=0.5, ema_decay=0.75, ema_warmup=False, backend=backend.name)
    averages = [param.detach().double() for param in params]
    for step in range(3):
        train(optimizer, [step])
        averages = [0.75 * average + 0.25 * param.detach() for average, param in zip(averages, params, strict=True)]
        own = copy.deepcopy(params)
        with optimizer.ema_weights():
            tolerance = 4 * torch.finfo(dtype).eps
            assert_close(params, averages, check_dtype=False, rtol=tolerance, atol=tolerance)
        assert_close(params, own, **BITWISE)


def test_ema_weights_nests_refuses_a_step_and_survives_the_error():
    (param,) = with_grads([4.0, 8.0])
    optimizer = steepest.SGD([param], lr=1, ema_decay=0.75, ema_warmup=False)
    optimizer.step()

    def step_inside():
        with optimizer.ema_weights():
            with optimizer.ema_weights():
                pass
            assert param.tolist() == [-1, -2]
            optimizer.step()

    with pytest.raises(RuntimeError, match="inside ema_weights"):
        step_inside()
    optimizer.step()
    assert param.tolist() == [-8, -16]


def test_ema_weights_leaves_parameters_without_an_average_alone():
    params = with_grads([4.0, 4.0], None, [4.0, 4.0])
    optimizer = steepest.SGD([{"params": params[:2], "ema_decay": 0.75}, {"params": params[2:]}], 1, ema_warmup=False)
    optimizer.step()
    with optimizer.ema_weights():
        assert [param[0].item() for param in params] == [-1, 0, -4]


def test_ema_weights_without_the_option_says_what_to_pass():
    with pytest.raises(RuntimeError, match="ema_decay"), steepest.SGD(make_params()).ema_weights():
        pass


def test_explain_names_the_back_end_and_counts_the_state(backend):
    optimizer = steepest.Adam(make_params(backend.device), backend=backend.name)
    served = f"{backend.name}: 2 tensors, 38 parameters, float32 on {backend.device}"
    assert served in optimizer.explain()
    assert "state: 0 bytes" in optimizer.explain()
    train(optimizer, [0])
    assert served in optimizer.explain()
    assert f"state: {2 * 38 * 4 + 2 * 8} bytes" in optimizer.explain()
    assert ("not fused" in optimizer.explain()) == (backend.name == "torch")


def test_explain_says_which_parameter_is_not_fused_and_why():
    params = {"dense": torch.zeros(4), "sliced": torch.zeros(4, 4)[:, :2]}
    optimizer = steepest.SGD(params.items())
    with pytest.warns(UserWarning, match="'sliced'"):
        train(optimizer, [0])
    _, fused, unfused, names, _ = optimizer.explain().splitlines()
    assert "llvm" in fused
    assert "not fused, because the parameter is a view with gaps" in unfused
    assert names.strip() == "parameter 'sliced'"


def test_a_back_end_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        steepest.SGD(make_params(), backend="cuda")
    with pytest.raises(ValueError, match=r"llvm.*meta"):
        steepest.SGD(make_params("meta"), backend="llvm")


@pytest.mark.parametrize("setting", [{"backend": "torch"}, {"max_grad_norm": 1.0}, {"lr": -1}], ids=str)
def test_a_group_that_does_not_fit_is_not_added(setting):
    optimizer = steepest.SGD(make_params())
    with pytest.raises(ValueError, match=next(iter(setting))):
        optimizer.add_param_group({"params": make_params()} | setting)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: [{"params": model}]], ids=["bare", "in-a-group"])
def test_a_module_means_its_named_parameters(wrap):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    (group,) = steepest.AdamW(wrap(model)).param_groups
    assert group["param_names"] == ["0.weight", "0.bias"]
    assert list(map(id, group["params"])) == [id(model[0].weight), id(model[0].bias)]


@pytest.mark.parametrize("case", OPTIMIZERS + MODERN, ids=str)
def test_an_unknown_option_is_an_error_that_suggests_the_nearest(case):
    with pytest.raises(TypeError, match=f"{case.name} .*'max_norm'.*did you mean 'max_grad_norm'"):
        case.ours(make_params(), max_norm=1.0)


@pytest.mark.parametrize("stepped", [False, True])
def test_explain_counts_frozen_parameters_apart(backend, stepped):
    model = torch.nn.Sequential(torch.nn.Linear(100, 100).requires_grad_(False), torch.nn.Linear(100, 1))
    optimizer = steepest.Adam(model.to(backend.device), backend=backend.name)
    if stepped:
        model(torch.ones(100, device=backend.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    text = optimizer.explain()
    assert f"{backend.name}: 2 tensors, 101 parameters" in text
    assert "frozen: 2 tensors, 10,100 parameters" in text
    assert f"{(8 + 16 / 101) * stepped:.2f} a parameter" in text


def test_explain_follows_a_parameter_that_is_frozen_or_thawed_later():
    model = torch.nn.Linear(4, 2)
    optimizer = steepest.SGD(model)
    train(optimizer, [0])
    optimizer.zero_grad()
    model.weight.requires_grad_(False)
    assert "frozen: 1 tensors, 8 parameters" in optimizer.explain()
    model.weight.requires_grad_(True)
    assert "frozen" not in optimizer.explain()


@pytest.mark.parametrize("case", OPTIMIZERS + MODERN, ids=str)
def test_an_optimizer_without_groups_does_nothing_until_it_gets_one(case):
    params, expected = make_params(shapes=MATRICES), make_params(shapes=MATRICES)
    optimizer = case.ours(make_params(shapes=MATRICES), max_grad_norm=1.0)
    train(optimizer, [0])
    optimizer.param_groups = []
    optimizer.state.clear()
    optimizer.step()
    optimizer.set_lr(0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (optimizer.lr, optimizer.grad_norm().item(), optimizer.last_step.skipped.item()) == (0, 0, False)
    assert "0 bytes" in optimizer.explain()
    optimizer.add_param_group({"params": params})
    train(optimizer, range(2))
    train(case.ours(expected, max_grad_norm=1.0), range(2))
    assert_close(params, expected, **BITWISE)


FIRST_USES = {
    "step": lambda optimizer: None,
    "explain": lambda optimizer: optimizer.explain(),
    "set_lr": lambda optimizer: optimizer.set_lr(0.1),
    "checkpoint": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("first_use", FIRST_USES)
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_torchs_groups_may_be_assigned_and_our_options_still_hold(case, first_use):
    params, expected = make_params(), make_params()
    optimizer, theirs = case.ours(make_params(), lr=7.0, max_grad_norm=1.0), case.torchs(expected)
    optimizer.param_groups = case.torchs(params).param_groups
    FIRST_USES[first_use](optimizer)
    for step in range(3):
        train(optimizer, [step])
        set_grads(expected, step)
        torch.nn.utils.clip_grad_norm_(expected, 1.0)
        theirs.step()
    assert_close(params, expected)


def test_an_appended_group_is_checked_like_an_added_one():
    optimizer = steepest.SGD(make_params())
    optimizer.param_groups.append({"params": make_params(), "lr": -1.0})
    with pytest.raises(ValueError, match=r"lr .*-1"):
        optimizer.step()
