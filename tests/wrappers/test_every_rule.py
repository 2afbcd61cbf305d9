"""Every wrapper over every rule, against a loop in float64 around the plain optimizer."""

import copy
import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import ops, wrappers
from tests.support import Backend, make_params, set_grads
from tests.table import EVERY, TABLE

STEPS, LR = 5, 0.1
WRAPPERS = {
    "cautious": wrappers.Cautious(),
    "cautious_decay": wrappers.CautiousDecay(),
    "lookahead": wrappers.Lookahead(k=2, alpha=0.3),
    "hyperball": wrappers.Hyperball(),
    "mars": wrappers.Mars(gamma=0.2),
    "schedule_free": wrappers.ScheduleFree(momentum=0.7),
    "langevin": wrappers.Langevin(temperature=0.01, seed=5),
}
WITHOUT_DIRECTION = {name for name, row in TABLE.items() if not row.direction}
PENALIZED = {"SGD", "Adagrad", "Adadelta", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "LARS", "ADOPT", "SparseAdam"}
REFUSED = {
    "cautious": WITHOUT_DIRECTION,
    "cautious_decay": WITHOUT_DIRECTION | PENALIZED,
    "hyperball": WITHOUT_DIRECTION,
    "mars": {"Adagrad", "Adadelta", "Rprop", "ASGD", "Adafactor"},
    "schedule_free": {"ScheduleFreeAdamW"},
}


@dataclass(frozen=True)
class Draws(steepest.Rule):
    def update(self, param, grad, state, step):
        return ops.normal(5), {}


class Plain:
    """The optimizer without wrappers, at any weights and gradients."""

    def __init__(self, case, params):
        self.params, self.name = params, case.name
        self.optimizer = case.ours(params, backend="torch", maximize=False)
        self.group = self.optimizer.param_groups[0]

    def update(self, weights, grads, optimizer=None):
        optimizer = optimizer or self.optimizer
        params = optimizer.param_groups[0]["params"]
        for param, weight, grad in zip(params, weights, grads, strict=True):
            param.detach().copy_(weight)
            param.grad = grad
        optimizer.step()
        return [param.detach().clone() for param in params]

    def split(self, weights, grads):
        """For each unit of the rate: the direction, which is along the step without decay; and the decay's share."""
        (twin := copy.deepcopy(self.optimizer)).param_groups[0]["weight_decay"] = 0
        for w, new, undecayed in zip(
            weights, self.update(weights, grads), self.update(weights, grads, twin), strict=True
        ):
            if self.name in PENALIZED:
                yield (w - new) / LR, 0
                continue
            both = torch.stack([w - undecayed, w]).flatten(1).T
            along, decay = both.pinverse() @ (w - new).flatten() / LR
            yield along * (w - undecayed), decay


def cautious(plain, weights, grads, *_):
    for w, g, (u, decay) in zip(weights, grads, plain.split(weights, grads), strict=True):
        mask = (u * (g + (plain.name in PENALIZED) * plain.group.get("weight_decay", 0) * w) > 0).double()
        yield w - LR * (u * mask / mask.mean().clamp(min=1e-3) + decay * w)


def cautious_decay(plain, weights, grads, *_):
    for w, (u, decay) in zip(weights, plain.split(weights, grads), strict=True):
        yield w - LR * (u + decay * (u * w >= 0) * w)


def lookahead(plain, weights, grads, memory, t):
    slow, fast = memory.setdefault("slow", weights), plain.update(weights, grads)
    if t % 2 == 0:
        fast = memory["slow"] = [a + 0.3 * (b - a) for a, b in zip(slow, fast, strict=True)]
    return fast


def hyperball(plain, weights, grads, *_):
    for w, (u, decay) in zip(weights, plain.split(weights, grads), strict=True):
        moved = w - LR * w.norm() * u / u.norm().clamp(min=1e-300)
        yield moved * w.norm() / moved.norm() if w.ndim > 1 else w - LR * (u + decay * w)


def mars(plain, weights, grads, memory, t):
    beta = plain.group["momentum"] if "momentum" in plain.group else plain.group["betas"][0]
    last, memory["last"] = memory.get("last", grads), grads
    corrected = [g + 0.2 * beta / (1 - beta) * (g - old) for g, old in zip(grads, last, strict=True)]
    clipped = [c / c.norm().clamp(min=1) if g.ndim > 1 else g for c, g in zip(corrected, grads, strict=True)]
    return plain.update(weights, clipped)


def schedule_free(plain, weights, grads, memory, t):
    z = memory["z"] = plain.update(memory.get("z", weights), grads)
    rate = memory["rate"] = max(memory.get("rate", 0), LR * (plain.group["d"] if plain.name == "Prodigy" else 1))
    share = rate**2 / (total := memory.get("total", 0) + rate**2)
    x = [a + share * (b - a) for a, b in zip(memory.get("x", weights), z, strict=True)]
    memory |= {"x": x, "total": total}
    return [0.7 * a + 0.3 * b for a, b in zip(x, z, strict=True)]


def langevin(plain, weights, grads, memory, t):
    draws = memory.setdefault("draws", steepest.Optimizer([w.clone() for w in weights], Draws(), backend="torch"))
    noises = plain.update(weights, grads, draws)
    return [w + math.sqrt(2 * LR * 0.01) * n for w, n in zip(plain.update(weights, grads), noises, strict=True)]


def compare(name, case, backend):
    shapes = [(6, 6), (5,)] if TABLE[case.name].vectors else [(6, 6)]
    params = make_params(backend.device, torch.float64, shapes)
    decay = {} if case.name in ("Rprop", "SparseAdam") else {"weight_decay": 0.2}
    case = case._replace(arguments=case.arguments | decay | {"lr": LR})
    if case.name in REFUSED.get(name, ()):
        with pytest.raises(ValueError, match=f"(?i){name.replace('_', '')}.*(cannot wrap {case.name}|twice)"):
            case.ours(params, wrappers=[WRAPPERS[name]])
        return
    optimizer = case.ours(params, wrappers=[WRAPPERS[name]], backend=backend.name, maximize=True)
    plain, memory = Plain(case, make_params(dtype=torch.float64, shapes=shapes)), {}
    weights = [param.detach().clone() for param in plain.params]
    for t in range(1, STEPS + 1):
        set_grads(params, t)
        optimizer.step()
        weights = list(globals()[name](plain, weights, [-param.grad.cpu() for param in params], memory, t))
        assert_close(params, weights, rtol=1e-8, atol=1e-8, check_device=False)
    assert hasattr(optimizer, "eval") == ("x" in memory or case.name == "ScheduleFreeAdamW")
    if "x" in memory:
        optimizer.eval()
        assert_close(params, memory["x"], rtol=1e-8, atol=1e-8, check_device=False)


def pairs():
    """The kernels take long to compile, so each rule has one wrapper there, and the slow tests have the rest."""
    for (row, case), (column, name) in itertools.product(enumerate(EVERY), enumerate(WRAPPERS)):
        marks = [pytest.mark.slow] * (row % len(WRAPPERS) != column)
        yield pytest.param(name, case, id=f"{name}-{case.name}", marks=marks)


def test_the_table_has_every_wrapper():
    assert {type(wrapper).__name__ for wrapper in WRAPPERS.values()} == set(wrappers.__all__)


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)
@pytest.mark.parametrize("name", WRAPPERS)
def test_in_tensor_operations(name, case):
    compare(name, case, Backend("torch", "cpu"))


@pytest.mark.parametrize(("name", "case"), list(pairs()))
@pytest.mark.slow_in_interpreter
def test_on_the_kernels(name, case, kernel):
    compare(name, case, kernel)
