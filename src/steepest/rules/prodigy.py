"""Prodigy."""

import math
from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update, direction_of, optional
from steepest.rules.terms import descent, is_zero, mean_square
from steepest.trace.graph import Value


@dataclass(frozen=True)
class Prodigy(Rule):
    """Adam that finds its own learning rate `d` (Mishchenko and Defazio, 2024), with the results of `prodigyopt`.

    `d` is a lower bound on the distance from the first weights `p0` to a solution. `lr` only scales it. It is
    found from every `slice_p`-th weight.
    """

    lr: Value = 1.0
    betas: tuple[Value, Value] = (0.9, 0.999)
    beta3: Value = None
    eps: Value = 1e-8
    weight_decay: Value = 0.0
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Value = 1e-6
    d_coef: Value = 1.0
    growth_rate: Value = math.inf
    slice_p: int = optional(1)

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay)
        checks.require(
            lambda x: 0 < x < math.inf, "a finite number above 0", eps=self.eps, d0=self.d0, d_coef=self.d_coef
        )
        checks.require(lambda rate: rate >= 1, "1 or more", growth_rate=self.growth_rate)
        checks.betas(self.betas)
        checks.count(slice_p=self.slice_p)
        checks.fraction(beta3=0 if self.beta3 is None else self.beta3)

    def slots(self) -> dict[str, Slot]:
        momentum = {} if is_zero(self.betas[0]) else {"exp_avg": averages.momentum(self.betas[0], "exp_avg_sq")}
        s = averages.momentum(self.betas[1] ** 0.5 if self.beta3 is None else self.beta3)
        if (every := int(self.slice_p)) > 1:  # only the sum of its sizes counts, in which rounding noise cancels
            s = Slot(holds="signed", every=every)
        return momentum | {
            "exp_avg_sq": averages.magnitude(self.betas[1]),
            "s": s,
            "p0": Slot(init=Slot.WEIGHTS, until="started", every=every),
            "started": Slot(scalar=True),
            **{name: Slot(init=self.d0, shared=True) for name in ("d", "d_max")},
            **{name: Slot(shared=True) for name in ("d_numerator", "k")},
        }

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        d, is_on, rate = state["d"], self.lr > 0, self.lr * self._unit_rate(state)
        beta3 = ops.sqrt(self.betas[1]) if self.beta3 is None else self.beta3
        grad = descent(param, grad, False, self.weight_decay, self.decouple)
        decay1, decay2, decay3 = (ops.where(is_on, beta, 1) for beta in (*self.betas, beta3))  # at rate 0 they rest
        sample = ops.where(ops.sampled(), grad, 0)
        s = decay3 * state["s"] + d / self.d0 * (ops.where(is_on, d, 0) if self.safeguard_warmup else rate) * sample
        new = {"exp_avg_sq": mean_square(state["exp_avg_sq"], d * grad, decay2), "s": s, "p0": state["p0"]}
        new["started"] = ops.where(is_on, 1, state["started"])
        numerator = beta3 * state["d_numerator"] + ops.total(d / self.d0 * rate * sample * (state["p0"] - param))
        new |= self._estimate(state, numerator, ops.total(ops.where(is_on, abs(s), 0)))
        momentum = new["d"] * grad
        if "exp_avg" in state:
            momentum = new["exp_avg"] = ops.lerp(state["exp_avg"], d * grad, 1 - decay1)
        return self._taken(state, new) * momentum / (ops.sqrt(new["exp_avg_sq"]) + new["d"] * self.eps), new

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        if not self.decouple:
            return param
        _, new = direction_of(self, param, grad, state, step)
        return param * (1 - self.lr * self._taken(state, new) * self.weight_decay)

    def _unit_rate(self, state: Slots) -> Value:
        """The learning rate for each unit of `lr`."""
        (beta1, beta2), k = self.betas, state["k"] + 1
        return state["d"] * ops.sqrt(1 - beta2**k) / (1 - beta1**k) if self.use_bias_correction else state["d"]

    def _taken(self, state: Slots, new: Slots) -> Value:
        """The same, but 0 while there has been no gradient."""
        return ops.where(new["k"] > state["k"], self._unit_rate(state), 0)

    def _estimate(self, state: Slots, numerator: Value, denominator: Value) -> dict[str, Value]:
        """The shared slots, which stay as they are while there has been no gradient."""
        bound = self.d_coef * numerator / ops.where(denominator == 0, 1, denominator)
        d = ops.where(state["d"] == self.d0, ops.maximum(state["d"], bound), state["d"])  # the first growth is free
        d_max = ops.maximum(state["d_max"], bound)
        new = {"d": d * ops.minimum(d_max / d, self.growth_rate), "d_max": d_max, "d_numerator": numerator}
        return {name: ops.where(denominator == 0, state[name], x) for name, x in (new | {"k": state["k"] + 1}).items()}
