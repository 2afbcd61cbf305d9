"""Times a user's rule and the functional form against their alternatives, on the CPU.

python benchmarks/functional.py    (needs about 5 GB of memory)
"""

import time
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch

import steepest
from steepest import Optimizer, Rule, Slot, functional, ops, rules

LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Signum(Rule):
    lr: float = 1e-3
    beta: float = 0.9

    def slots(self):
        return {"momentum": Slot()}

    def update(self, param, grad, state, step):
        momentum = ops.lerp(grad, state["momentum"], self.beta)
        return param - self.lr * ops.sign(momentum), {"momentum": momentum}


def compare(title, ours, theirs, rounds):
    """Each round times both, and they take turns to go first. The speed-up is the median of the rounds' ratios."""
    seconds = {ours: [], theirs: []}
    for turn in range(-1, rounds):  # the first round compiles
        for step in (ours, theirs) if turn % 2 else (theirs, ours):
            start = time.perf_counter()
            step()
            if turn >= 0:
                seconds[step].append(time.perf_counter() - start)
    ratios = sorted(other / own for own, other in zip(seconds[ours], seconds[theirs], strict=True))
    print(
        f"{title}: {1e3 * median(seconds[ours]):.1f} ms against {1e3 * median(seconds[theirs]):.1f} ms, "
        f"speed-up {median(ratios):.2f} (quartiles {ratios[rounds // 4]:.2f} to {ratios[3 * rounds // 4]:.2f})"
    )


def parameter(size):
    """Contenders share it, so that both read the same pages."""
    param = torch.rand(size)
    param.grad = torch.rand(size).sub_(0.5)
    return param


def own_rule():
    params = [parameter(1_000_000) for _ in range(66)]
    signum, sgd = Optimizer(params, Signum()), steepest.SGD(params, momentum=0.9)
    compare("Signum against SGD with momentum, 66M", signum.step, sgd.step, rounds=41)


def adam():
    rule, param = rules.Adam(LR, (BETA1, BETA2), EPS), parameter(50_000_000)
    p, g = param.numpy(), param.grad.numpy()
    state, tensor_state = functional.init(rule, p), functional.init(rule, param)
    m, v = np.zeros_like(p), np.zeros_like(p)
    correction1, correction2 = 1 - BETA1, 1 - BETA2  # those of the first step; later ones cost the same

    def in_place():
        functional.update_(rule, p, g, state)

    def in_numpy(p=p, m=m, v=v):
        m *= BETA1
        m += (1 - BETA1) * g
        v *= BETA2
        v += (1 - BETA2) * g * g
        p -= LR / correction1 * m / (np.sqrt(v / correction2) + EPS)

    def as_in_the_paper():
        mean = BETA1 * m + (1 - BETA1) * g
        square = BETA2 * v + (1 - BETA2) * g * g
        mean_hat, square_hat = mean / correction1, square / correction2
        return p - LR * mean_hat / (np.sqrt(square_hat) + EPS), mean, square

    def pure():
        return functional.update(rule, param, param.grad, tensor_state)

    def in_torch():
        mean = BETA1 * tensor_state.slots["exp_avg"] + (1 - BETA1) * param.grad
        square = BETA2 * tensor_state.slots["exp_avg_sq"] + (1 - BETA2) * param.grad * param.grad
        return param - LR / correction1 * mean / ((square / correction2).sqrt() + EPS), mean, square

    compare("update_ on NumPy arrays against the class, 50M", in_place, Optimizer([param], rule).step, rounds=41)
    compare("update_ against Adam in NumPy, in place, 50M", in_place, in_numpy, rounds=7)
    compare("update_ against Adam in NumPy, as in the paper, 50M", in_place, as_in_the_paper, rounds=7)
    functional.update_(rule, param, param.grad, tensor_state)
    compare("update against Adam in torch operations, 50M", pure, in_torch, rounds=5)


if __name__ == "__main__":
    print(f"torch {torch.__version__}, NumPy {np.__version__}, {torch.get_num_threads()} threads, float32")
    own_rule()
    adam()
