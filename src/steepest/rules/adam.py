"""Adam and its family."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import descent, mean_square
from steepest.rules.wrapped import CautiousKeywords
from steepest.trace.graph import Value


def adam_slots(betas: tuple[Value, Value]) -> dict[str, Slot]:
    return {"exp_avg": averages.momentum(betas[0], "exp_avg_sq"), "exp_avg_sq": averages.magnitude(betas[1])}


def adam_moments(grad: Value, state: Slots, betas: tuple[Value, Value]) -> dict[str, Value]:
    return {
        "exp_avg": ops.lerp(state["exp_avg"], grad, 1 - betas[0]),
        "exp_avg_sq": mean_square(state["exp_avg_sq"], grad, betas[1]),
    }


def adam_direction(moments: Slots, step: Value, betas: tuple[Value, Value], eps: Value) -> Value:
    """The plain form, for rules that build on it."""
    denominator = ops.sqrt(moments["exp_avg_sq"]) * ops.rsqrt(1 - betas[1] ** step) + eps
    return 1 / (1 - betas[0] ** step) * moments["exp_avg"] / denominator


@dataclass(frozen=True)
class Moments(Rule):
    """What the family shares: moving averages of the gradient and of its square."""

    lr: Value = 1e-3
    betas: tuple[Value, Value] = (0.9, 0.999)
    eps: Value = 1e-8
    weight_decay: Value = 0.0

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
        checks.betas(self.betas)

    def slots(self) -> dict[str, Slot]:
        return adam_slots(self.betas)

    def _corrections(self, step: Value) -> tuple[Value, Value]:
        return 1 - self.betas[0] ** step, 1 - self.betas[1] ** step


@dataclass(frozen=True)
class Adam(Moments):
    """Adam (Kingma and Ba, 2015), and AMSGrad (Reddi et al., 2018)."""

    amsgrad: bool = False
    maximize: bool = False
    decoupled_weight_decay: bool = False
    bias_correction: bool = True
    eps_root: Value = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.non_negative(eps_root=self.eps_root)

    def slots(self) -> dict[str, Slot]:
        if not self.amsgrad:
            return super().slots()
        # The maximum never forgets, and it would keep the highest noise of the average too.
        return super().slots() | {"exp_avg_sq": averages.LONG_SQUARES, "max_exp_avg_sq": averages.LONG_SQUARES}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay, self.decoupled_weight_decay)
        m = ops.lerp(state["exp_avg"], grad, 1 - self.betas[0])
        v = mean_square(state["exp_avg_sq"], grad, self.betas[1])
        new = {"exp_avg": m, "exp_avg_sq": v}
        if self.amsgrad:
            v = new["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], v)
        c1, c2 = self._corrections(step) if self.bias_correction else (1, 1)
        return 1 / c1 * m / (ops.sqrt(v + self.eps_root * c2) * c2**-0.5 + self.eps), new


@dataclass(frozen=True)
class AdamW(Adam, CautiousKeywords):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: Value = 1e-2
    decoupled_weight_decay: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cautious_weight_decay and not self.decoupled_weight_decay:
            raise ValueError("cautious_weight_decay needs decoupled_weight_decay=True")


@dataclass(frozen=True)
class SparseAdam(Rule):
    """Lazy Adam. As in torch, `eps` is added before the second moment's bias is corrected."""

    lr: Value = 1e-3
    betas: tuple[Value, Value] = (0.9, 0.999)
    eps: Value = 1e-8
    maximize: bool = False
    sparse_gradients = "lazy"

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, eps=self.eps)
        checks.betas(self.betas)

    def slots(self) -> dict[str, Slot]:
        return adam_slots(self.betas)

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        new = adam_moments(-grad if self.maximize else grad, state, self.betas)
        correction = ops.sqrt(1 - self.betas[1] ** step) / (1 - self.betas[0] ** step)
        return correction * new["exp_avg"] / (ops.sqrt(new["exp_avg_sq"]) + self.eps), new


@dataclass(frozen=True)
class Adamax(Moments):
    """Adam with the infinity norm in place of the second moment (Kingma and Ba, 2015)."""

    lr: Value = 2e-3
    maximize: bool = False
    decoupled_weight_decay = False

    def slots(self) -> dict[str, Slot]:
        beta1, beta2 = self.betas
        return {"exp_avg": averages.momentum(beta1, "exp_inf"), "exp_inf": averages.magnitude(beta2, "positive")}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        beta1, beta2 = self.betas
        grad = descent(param, grad, self.maximize, self.weight_decay)
        exp_avg = ops.lerp(state["exp_avg"], grad, 1 - beta1)
        exp_inf = ops.maximum(beta2 * state["exp_inf"], ops.abs(grad) + self.eps)
        return 1 / (1 - beta1**step) * exp_avg / exp_inf, {"exp_avg": exp_avg, "exp_inf": exp_inf}


@dataclass(frozen=True)
class NAdam(Moments):
    """Adam with Nesterov momentum (Dozat, 2016)."""

    lr: Value = 2e-3
    momentum_decay: Value = 4e-3
    decoupled_weight_decay: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.non_negative(momentum_decay=self.momentum_decay)

    def slots(self) -> dict[str, Slot]:
        return {"mu_product": Slot(init=1.0, scalar=True)} | super().slots()

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay, self.decoupled_weight_decay)
        new = adam_moments(grad, state, self.betas)
        mu, mu_next = (self.betas[0] * (1 - 0.5 * 0.96 ** (t * self.momentum_decay)) for t in (step, step + 1))
        mu_product = new["mu_product"] = state["mu_product"] * mu
        momentum = (1 - mu) / (1 - mu_product) * grad + mu_next / (1 - mu_product * mu_next) * new["exp_avg"]
        return momentum / (ops.sqrt(new["exp_avg_sq"]) * ops.rsqrt(self._corrections(step)[1]) + self.eps), new


@dataclass(frozen=True)
class RAdam(Moments):
    """Adam that is plain momentum until its variance estimate can be trusted (Liu et al., 2020)."""

    decoupled_weight_decay: bool = False
    maximize: bool = False

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay, self.decoupled_weight_decay)
        new = adam_moments(grad, state, self.betas)
        correction1, correction2 = self._corrections(step)
        rho_inf = 2 / (1 - self.betas[1]) - 1
        rho = rho_inf - 2 * step * self.betas[1] ** step / correction2
        trusted = rho > 5
        # The bounds act only on the arm that is not taken, and keep it finite.
        rho, rho_inf = ops.maximum(rho, 5), ops.maximum(rho_inf, 5)
        rectifier = ops.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho) * correction2)
        scale = ops.where(trusted, rectifier / (ops.sqrt(new["exp_avg_sq"]) + self.eps), 1)
        return 1 / correction1 * new["exp_avg"] * scale, new
