"""`ema_decay` against a loop that averages every parameter after every step, whatever happens in between."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import steepest
from tests.compact import assert_identical, snapshot
from tests.sparse.support import lookups, sparse
from tests.support import make_params, set_grads, through_file

CLOSE = {"rtol": 1e-10, "atol": 1e-10, "check_device": False, "check_dtype": False}


class PlainLoop:
    """It averages as late as it can, so that an edit after a step counts for that step."""

    def __init__(self, model, warmup=True):
        self.model, self.warmup, self.steps, self.decay = model, warmup, 0, None
        self.average = self.weights()

    def weights(self):
        return {name: param.detach().cpu().double().clone() for name, param in self.model.named_parameters()}

    def now(self):
        if self.decay is None:
            return self.average if self.steps else self.weights()
        return {name: self.decay * self.average[name] + (1 - self.decay) * x for name, x in self.weights().items()}

    def step(self, optimizer):
        before, decay = self.now(), optimizer.param_groups[0]["ema_decay"]
        optimizer.step()
        if optimizer.last_step.skipped and optimizer.param_groups[0].get("clip_by") != "tensor":
            return
        self.average, self.decay = before, None
        if decay is not None:
            self.steps += 1
            self.decay = min(float(decay), (1 + self.steps) / (10 + self.steps)) if self.warmup else float(decay)

    def check(self, optimizer, **tolerance):
        assert_close(dict(optimizer.ema_state_dict(self.model)), self.now(), **CLOSE | tolerance)


def model_of(device="cpu", dtype=torch.float64, shapes=((9, 3), (4, 2), (3,))):
    """The first parameter is the table."""
    return nn.ParameterList(make_params(device, dtype, shapes))


class Run:
    def __init__(self, backend, warmup, options):
        self.model, self.options = model_of(backend.device), options | {"backend": backend.name, "ema_warmup": warmup}
        self.optimizer, self.loop, self.draws = self.new_optimizer(self.model), PlainLoop(self.model, warmup), 0
        self.rows = []  # of the table, which the latest step took

    def new_optimizer(self, model):
        groups = [{"params": [model[0]], "lazy": True}, {"params": list(model)[1:]}]
        return steepest.AdamW(groups, lr=0.1, ema_decay=0.8, **self.options)

    def step(self, table, has_gradient, spoilt):
        self.draws += 1
        set_grads(self.model, self.draws)
        if table != "dense":
            self.model[0].grad = lookups(self.model[0], self.draws, 3, table) if table else None
        for param, has in zip(self.model[1:], has_gradient, strict=True):
            param.grad = param.grad if has else None
        if "skip_nonfinite" in self.options and (grad := self.model[spoilt % 3].grad) is not None and spoilt < 3:
            self.model[spoilt].grad = grad * math.inf
        self.loop.step(self.optimizer)
        is_taken = table in (1, 2) and not self.optimizer.last_step.skipped
        self.rows = self.model[0].grad._indices()[0] if is_taken else []

    def edit(self, index):
        """Of a table, only the rows that have just been stepped: nothing tells when another was edited."""
        if index or len(self.rows):
            self.model[index].data[slice(None) if index else self.rows] *= 0.5

    def decay(self, value):
        for group in self.optimizer.param_groups:
            group["ema_decay"] = value

    def evaluate(self):
        expected, before = self.loop.now(), snapshot(self.optimizer)
        with self.optimizer.ema_weights():
            assert_close(self.loop.weights(), expected, **CLOSE)
            for param in self.model:
                param.data.add_(1)
        assert_identical(snapshot(self.optimizer), before)

    def resume(self, is_inside, is_model_first):
        with self.optimizer.ema_weights() if is_inside else torch.no_grad():
            saved = through_file([self.model.state_dict(), self.optimizer.state_dict()])
        before, self.model = snapshot(self.optimizer), model_of(self.model[0].device)
        self.optimizer, self.loop.model = self.new_optimizer(self.model), self.model
        for part, state in list(zip((self.model, self.optimizer), saved, strict=True))[:: 1 if is_model_first else -1]:
            part.load_state_dict(state)
        nn.Identity()(None)  # any forward pass
        after = snapshot(self.optimizer)
        assert_identical({key: after[key] for key in before}, before)


steps = st.tuples(
    st.just("step"), st.sampled_from([1, 1, 2, 0, "dense"]), st.tuples(st.booleans(), st.booleans()), st.integers(0, 11)
)
events = st.one_of(
    steps,
    steps,
    st.tuples(st.just("edit"), st.integers(0, 2)),
    st.tuples(st.just("decay"), st.sampled_from([0.0, 0.25, 0.99, torch.tensor(0.5)])),
    st.tuples(st.just("evaluate")),
    st.tuples(st.just("resume"), st.booleans(), st.booleans()),
)
OPTIONS = [{}, {"skip_nonfinite": True}, {"skip_nonfinite": True, "clip_by": "tensor"}]


def test_any_schedule_of_gradients_edits_decays_evaluations_and_resumes(backend):
    examples = 6 if backend.name == "triton" else 60

    @settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(st.lists(events, min_size=8, max_size=20), st.booleans(), st.sampled_from(OPTIONS))
    def check(schedule, warmup, options):
        run = Run(backend, warmup, options)
        for name, *arguments in schedule:
            getattr(run, name)(*arguments)
            run.loop.check(run.optimizer)

    check()


@pytest.mark.parametrize(
    ("name", "options", "dtype", "shape"),
    [
        ("AdamW", {"lazy": True}, torch.float32, (200, 8)),
        ("AdamW", {"lazy": True, "state_dtype": torch.int8}, torch.bfloat16, (600, 7)),
        ("SparseAdam", {}, torch.float32, (200,)),
        ("Adagrad", {"lazy": True, "rowwise": True}, torch.float32, (200, 2, 4)),
    ],
)
def test_rows_that_are_seldom_looked_up(name, options, dtype, shape, backend):
    model = model_of(backend.device, dtype, [shape])
    optimizer = getattr(steepest, name)(model, lr=0.1, ema_decay=0.9, backend=backend.name, **options)
    loop, generator = PlainLoop(model), torch.Generator().manual_seed(0)
    for _ in range(8 if backend.name == "triton" else 150):
        rows = (torch.rand(6, generator=generator) ** 4 * shape[0]).long()
        model[0].grad = sparse(rows, torch.randn(6, *shape[1:], generator=generator), model[0])
        loop.step(optimizer)
    loop.check(optimizer, rtol=1e-5 if dtype == torch.float32 else 2**-8, atol=1e-5)


def test_a_lazy_step_touches_only_the_average_of_its_rows():
    model = model_of(shapes=[(50, 2), (50, 2)])
    optimizer = steepest.SGD(model, lazy=True, ema_decay=0.5)
    for row in range(4):
        before = copy.deepcopy([optimizer.state.get(param, {}).get("ema") for param in model])
        model[0].grad = sparse([row], torch.ones(1, 2), model[0])
        for param in model:
            param.data.add_(1)
        optimizer.step()
    changed = [
        (optimizer.state[param]["ema"] != old).any(1).nonzero() for param, old in zip(model, before, strict=True)
    ]
    assert [rows.flatten().tolist() for rows in changed] == [[3], []]


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Prodigy", "Adafactor"])
def test_layers_that_are_frozen_thawed_and_added(name, quick_backend):
    model = model_of(quick_backend.device, shapes=[(3, 3)] * 5)
    model[2].requires_grad_(False), model[3].requires_grad_(False)
    optimizer = getattr(steepest, name)(list(model)[:4], ema_decay=0.9, backend=quick_backend.name)
    loop = PlainLoop(model)
    for step in range(12):
        if step == 4:
            model[1].requires_grad_(False), model[2].requires_grad_(True)
        if step == 7:
            optimizer.add_param_group({"params": [model[4]]})
        model.zero_grad()
        set_grads([param for param in model if param.requires_grad], step)
        loop.step(optimizer)
        loop.check(optimizer)
    assert model[3] not in optimizer.state  # frozen from the start, it needs no copy


def test_steps_at_rate_0_count_and_an_average_that_is_switched_off_waits(quick_backend):
    model = model_of(quick_backend.device)
    optimizer, loop = steepest.SGD(model, ema_decay=0.9, backend=quick_backend.name), PlainLoop(model)
    for step, (lr, decay) in enumerate([(0, 0.9), (0, 0.9), (1, 0.9), (1, None), (1, None), (1, 0.9), (1, 0.9)]):
        optimizer.param_groups[0].update(lr=lr, ema_decay=decay)
        if step in (1, 6):
            optimizer.load_state_dict(through_file(optimizer.state_dict()))
        set_grads(model, step)
        loop.step(optimizer)
    loop.check(optimizer)


def test_steps_in_the_backward_pass(quick_backend):
    model = model_of(quick_backend.device)
    optimizer, twin = steepest.AdamW(model, lr=0.1, ema_decay=0.9, backend=quick_backend.name), copy.deepcopy(model)
    plain, loop = torch.optim.AdamW(twin, lr=0.1), PlainLoop(twin)
    plain.param_groups[0]["ema_decay"], plain.last_step = 0.9, optimizer.last_step
    with steepest.step_in_backward(optimizer):
        for used in [0], [0, 1], [2], [1, 2], [0]:
            twin.zero_grad()
            for each in model, twin:
                sum(each[index].square().sum() for index in used).backward()
            optimizer.step()
            loop.step(plain)
    assert_close(dict(optimizer.ema_state_dict(model)), loop.now(), **CLOSE)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_that_is_made_inside_the_block_has_the_training_weights(copied):
    model = model_of()
    optimizer = steepest.SGD(model, lr=0.5, ema_decay=0.9)
    set_grads(model, 0)
    optimizer.step()
    with optimizer.ema_weights():
        _, twin = copied((model, optimizer))
    assert_identical(snapshot(twin), snapshot(optimizer))
