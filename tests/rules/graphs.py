"""Random rules with reductions, and the same formulas in plain float64 tensor operations."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from steepest import Rule, Slot, ops

REDUCTIONS = ("sum", "mean", "amax", "norm")
DIMS = {"all": None, "row": -1, "column": -2}
LEAVES = ("param", "grad", "element", "row", "column", "scalar", "shared")
SLOTS = {"element": None, "row": "row", "column": "column", "scalar": "all"}
EDGE = 0.0123  # where no sum of the leaves lies
CONDITIONS = {  # in a rule, and on float64 tensors
    "above": (lambda x, y: x > y + EDGE, lambda x, y: (x > y + EDGE).double()),
    "count": (lambda x, y: (x > EDGE) + (y > EDGE), lambda x, y: (x > EDGE).double() + (y > EDGE).double()),
    "gap": (lambda x, y: (x > EDGE) - (y < EDGE), lambda x, y: (x > EDGE).double() - (y < EDGE).double()),
    "logic": (
        lambda x, y: (x > EDGE) ^ ~(y > EDGE) | (x > 1.01),
        lambda x, y: ((x > EDGE).eq(y > EDGE) | (x > 1.01)).double(),
    ),
}


def _branches(trees):
    return st.one_of(
        st.tuples(st.sampled_from(REDUCTIONS), st.sampled_from(list(DIMS)), trees),
        st.tuples(st.sampled_from(["add", "multiply", "larger"]), trees, trees),
        st.tuples(st.sampled_from(["total", "size", "sorted"]), trees),
    )


trees = _branches(st.recursive(st.sampled_from(("param", "grad", *LEAVES)), _branches, max_leaves=4))
"""A formula is a leaf's name, or a tuple of an operation and its arguments."""


def _with_conditions(trees):
    return st.one_of(
        _branches(trees),
        st.tuples(st.sampled_from(list(CONDITIONS)), trees, trees),
        st.tuples(st.just("where"), trees, trees, trees),
    )


conditional_trees = _with_conditions(st.recursive(st.sampled_from(LEAVES), _with_conditions, max_leaves=6))
"""These jump, so they are for float64."""


@ops.whole
def _sorted(x):
    return x.flatten().sort().values.view(x.shape)


def _value(tree, leaves):
    if isinstance(tree, str):
        return leaves[tree]
    op, *args = tree
    if op in REDUCTIONS:
        return getattr(ops, op)(_value(args[1], leaves), DIMS[args[0]])
    x, *other = (_value(arg, leaves) for arg in args)
    if op in CONDITIONS:
        return CONDITIONS[op][0](x, *other)
    if op == "where":
        return ops.where(x > EDGE, *other)
    if op == "total":
        return ops.tanh(ops.total(ops.tanh(x)) / 1000)
    if op == "size":
        return x / (1 + ops.size(x) + ops.size(x, -2))
    return {"add": lambda y: x + y, "multiply": lambda y: x * y, "larger": lambda y: ops.maximum(x, y)}.get(
        op, lambda: _sorted(x)
    )(*other)


def _reference(tree, each):
    """For each parameter, of which `each` has the leaves. A single number has no dimensions."""
    if isinstance(tree, str):
        return [leaves[tree] for leaves in each]
    op, *args = tree
    if op in REDUCTIONS:
        return [_reduced(op, x, DIMS[args[0]]) for x in _reference(args[1], each)]
    xs, *others = (_reference(arg, each) for arg in args)
    if op in CONDITIONS:
        return list(map(CONDITIONS[op][1], xs, *others))
    if op == "where":
        return list(map(torch.where, [x > EDGE for x in xs], *others))
    if op == "total":
        return [(sum(x.tanh().sum() for x in xs) / 1000).tanh()] * len(xs)
    if op == "size":
        return [x / (1 + x.numel() + (x.shape[-2] if x.ndim else 1)) for x in xs]
    if op == "sorted":
        return [x.flatten().sort().values.view(x.shape) for x in xs]
    return list(map({"add": torch.add, "multiply": torch.mul, "larger": torch.maximum}[op], xs, *others))


def _reduced(op, x, dim):
    along = {"dim": dim, "keepdim": True} if dim and x.ndim else {}
    if not x.numel():
        return x.sum(**along) - (math.inf if op == "amax" else 0)
    return x.square().sum(**along).sqrt() if op == "norm" else getattr(x, op)(**along)


def _for_slot(tree, name):
    return tree if SLOTS[name] is None else ("mean", SLOTS[name], ("add", tree, "grad"))


@dataclass(frozen=True)
class Formula(Rule):
    """Every slot follows the one formula, and so does the parameter."""

    tree: tuple

    def slots(self):
        reduced = {"row": Slot(init=0.5, reduced=-1), "column": Slot(init=-0.25, reduced=-2)}
        numbers = {"scalar": Slot(init=0.75, scalar=True), "shared": Slot(init=1.5, shared=True)}
        return {"element": Slot(init=0.125, holds="exact")} | reduced | numbers

    def update(self, param, grad, state, step):
        leaves = {"param": param, "grad": grad, **state}
        new = {name: _value(_for_slot(self.tree, name), leaves) for name in SLOTS}
        return param, new | {"shared": state["shared"] / 2}


def expected_states(tree, params, steps):
    """`steps` has the gradients of each step."""
    states = []
    for param in params:
        like = torch.zeros(param.shape, dtype=torch.float64)
        firsts = {"element": like + 0.125, "row": like.sum(-1, keepdim=True) + 0.5}
        firsts |= {"column": like.sum(-2, keepdim=True) - 0.25, "scalar": like.sum() + 0.75, "shared": like.sum() + 1.5}
        states.append(firsts)
    for grads in steps:
        pairs = zip(params, grads, states, strict=True)
        each = [{"param": p.detach().cpu().double(), "grad": g.cpu().double(), **state} for p, g, state in pairs]
        new = {name: _reference(_for_slot(tree, name), each) for name in SLOTS}
        states = [
            {name: new[name][index].expand(state[name].shape) for name in SLOTS} | {"shared": state["shared"] / 2}
            for index, state in enumerate(states)
        ]
    return states
