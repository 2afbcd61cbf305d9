"""A state machine: whatever is edited between steps, ours goes on as torch's class does in float64."""

import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch.testing import assert_close

from tests.support import params_of
from tests.table import CASES

pytestmark = [
    pytest.mark.usefixtures("float64_default"),
    pytest.mark.filterwarnings("ignore:steepest steps .* unfused"),
]
SHAPES = st.sampled_from([(3, 3), (2, 5), (17,), (), (0, 2)])
INDICES = st.integers(0, 11)  # of a parameter or a group, modulo their number
EDITABLE = [case for case in CASES if case.name != "Adagrad"]  # torch's makes its state in the constructor only


def pick(options, index):
    return options[index % len(options)]


def transposed(tensor):
    """The same values in another layout."""
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor.clone()


class Edits(RuleBasedStateMachine):
    """Each rule does the same to both optimizers, and most end with a step that compares them."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.generator, self.saved = backend, torch.Generator().manual_seed(0), None

    def random(self, shape):
        """The same values for each side."""
        values = torch.randn(shape, generator=self.generator)
        return values.to(self.backend.device, copy=True), values

    def build(self, groups):
        return self.case.ours(groups, max_grad_norm=self.max_norm, backend=self.backend.name)

    @property
    def both(self):
        return self.ours, self.torchs

    def pair(self, index):
        return [pick(params_of(optimizer), index) for optimizer in self.both]

    @initialize(case=st.sampled_from(EDITABLE), shapes=st.lists(SHAPES, min_size=2, max_size=4), clip=st.booleans())
    def start(self, case, shapes, clip):
        self.case, self.max_norm = case, 2.0 if clip else None
        ours, torchs = zip(*map(self.random, shapes), strict=True)
        self.ours, self.torchs = self.build(ours), case.torchs(torchs)
        self.step()

    def step(self, absent=(), turned=()):
        pairs = list(zip(*map(params_of, self.both), strict=True))
        for index, (param, twin) in enumerate(pairs):
            grad, twin.grad = (None, None) if index in absent else self.random(param.shape)
            if grad is not None:
                grad = transposed(grad) if index in turned else torch.empty_like(param).copy_(grad)
            param.grad = grad
        norm = torch.nn.utils.clip_grad_norm_(params_of(self.torchs), self.max_norm or float("inf"))
        for optimizer in self.both:
            optimizer.step()
        if self.max_norm:
            assert self.ours.last_step.grad_norm.item() == pytest.approx(norm.item())
        for param, twin in pairs:
            expected = {"param": twin, **self.torchs.state.get(twin, {})}
            found = {"param": param, **self.ours.state.get(param, {})}
            assert_close({key: found[key] for key in expected}, expected, rtol=1e-9, atol=1e-9, check_device=False)

    @rule(absent=st.sets(st.integers(0, 5)), turned=st.sets(st.integers(0, 5), max_size=1))
    def step_with_gradients_that_come_and_go(self, absent, turned):
        self.step(absent, turned)

    @rule(index=INDICES, key=st.sampled_from(["lr", "weight_decay", "eps"]), factor=st.sampled_from([0.5, 1.5]))
    def edit_a_number(self, index, key, factor):
        for optimizer in self.both:
            if key in (group := pick(optimizer.param_groups, index)):
                group[key] = group[key] * factor + 1e-3
        self.step()

    @rule(index=INDICES, beta=st.sampled_from([0.5, 0.85]), as_list=st.booleans())
    def cycle_the_momentum(self, index, beta, as_list):
        for optimizer in self.both:
            group = pick(optimizer.param_groups, index)
            if isinstance(group.get("betas"), list):
                group["betas"][0] = beta
            elif "betas" in group:
                group["betas"] = (list if as_list else tuple)([beta, group["betas"][1]])
            elif self.case.name == "SGD":
                group["momentum"] = beta
        self.step()

    @rule(index=INDICES)
    def flip_a_switch(self, index):
        for optimizer in self.both:
            pick(optimizer.param_groups, index)["maximize"] ^= True
        self.step()

    @rule(max_norm=st.sampled_from([None, 0.5, 2.0]))
    def set_the_clipping(self, max_norm):
        self.max_norm = self.ours.defaults["max_grad_norm"] = max_norm
        for group in self.ours.param_groups:
            group["max_grad_norm"] = max_norm
        self.saved = None  # torch's checkpoint would not bring the old limit back

    @rule(shape=SHAPES, new_group=st.booleans())
    def add_a_parameter(self, shape, new_group):
        for optimizer, param in zip(self.both, self.random(shape), strict=True):
            if new_group:
                optimizer.add_param_group({"params": [param], "lr": 0.03})
            else:
                optimizer.param_groups[0]["params"].append(param)
        self.saved = None

    @precondition(lambda self: len(params_of(self.ours)) > 2)
    @rule(index=INDICES, into=st.none() | INDICES)
    def drop_a_parameter_or_move_it(self, index, into):
        for optimizer in self.both:
            if params := pick(optimizer.param_groups, index)["params"]:
                param = params.pop(0)
                if into is None:
                    optimizer.state.pop(param, None)
                else:
                    pick(optimizer.param_groups, into)["params"].append(param)
        self.saved = None

    @rule()
    def reverse_the_groups(self):
        for optimizer in self.both:
            optimizer.param_groups.reverse()
        self.saved = None

    @rule(index=INDICES, how=st.sampled_from(["new", "new layout", "same address", "swapped"]))
    def replace_the_data(self, index, how):
        pair = self.pair(index)
        for param, values in zip(pair, self.random(pair[0].shape), strict=True):
            if how == "swapped":
                param.grad = None
                torch.utils.swap_tensors(param, values)
            elif how != "same address":
                param.data = transposed(values) if how == "new layout" else values
            elif param.shape == (3, 3):
                param.data = param.data.T
        self.step()

    @rule(index=INDICES, entry=INDICES, how=st.sampled_from(["assigned", "new layout", "data", "in place"]))
    def edit_a_state_entry(self, index, entry, how):
        pair = self.pair(index)
        if keys := sorted(self.torchs.state.get(pair[1], {}).keys() - {"grad_avg", "square_avg"}):
            key = pick(keys, entry)
            for optimizer, param in zip(self.both, pair, strict=True):
                state = optimizer.state[param]
                values = state[key] + 1 if key == "step" else state[key] / 2
                if how == "in place":
                    state[key].copy_(values)
                elif how == "data":
                    state[key].data = values
                else:
                    state[key] = transposed(values) if how == "new layout" else values
        self.step()

    @rule(index=INDICES, how=st.sampled_from(["all", "popped", "emptied"]))
    def clear_state(self, index, how):
        for optimizer, param in zip(self.both, self.pair(index), strict=True):
            if how == "popped":
                optimizer.state.pop(param, None)
            else:
                (optimizer.state if how == "all" else optimizer.state[param]).clear()

    @rule()
    def save(self):
        self.saved = io.BytesIO()
        torch.save([optimizer.state_dict() for optimizer in self.both], self.saved)

    @precondition(lambda self: self.saved)
    @rule(from_torchs=st.booleans(), into_a_new_one=st.booleans())
    def load(self, from_torchs, into_a_new_one):
        ours, torchs = torch.load(io.BytesIO(self.saved.getvalue()), weights_only=True)
        if into_a_new_one:
            self.ours = self.build([{"params": group["params"]} for group in self.ours.param_groups])
        self.ours.load_state_dict(torchs if from_torchs else ours)
        self.torchs.load_state_dict(torchs)
        self.step()

    @rule()
    def go_on_with_a_copy(self):
        self.ours = copy.deepcopy(self.ours)

    def teardown(self):
        if hasattr(self, "ours"):
            self.step()


@pytest.mark.slow_in_interpreter
def test_any_sequence_of_edits_and_steps_agrees_with_torch(backend):
    interpreted = backend.name == "triton" and backend.device == "cpu"
    effort = settings(max_examples=8 if interpreted else 60, stateful_step_count=20)
    run_state_machine_as_test(lambda: Edits(backend), settings=effort)
