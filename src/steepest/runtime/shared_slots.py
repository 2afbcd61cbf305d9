"""The new values of the slots that are one number for the whole optimizer."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from steepest.backends.torch import operations
from steepest.compiler import fields
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.trace import whole
from steepest.trace.graph import Node, TraceError, Value


def _outline(program: Program) -> object:
    """What two procedures must agree on, but for the values of their fields."""
    places = {node: index for index, node in enumerate(program.shared_formula)}
    formula = [(x.op, None if x.op == "hyperparameter" else x.detail, [places[arg] for arg in x.args]) for x in places]
    return program.totals, [(name, places[node]) for name, node in program.shared_stores.items()], formula


class SharedSlots:
    """One formula serves all parameters, so the groups must agree on it, and on the fields that it reads.

    Args:
        uses: Each coupled procedure, after the index of a group that has it.
    """

    def __init__(self, uses: Iterable[tuple[int, Program]], settings: Sequence[Settings]) -> None:
        self._hyperparameters = {
            use: [node.detail for node in use[1].shared_formula if node.op == "hyperparameter"]
            for use in dict.fromkeys(uses)
        }
        self.group, self.program = next(iter(self._hyperparameters))
        self.names = tuple(self.program.shared_stores)
        if any(_outline(other) != _outline(self.program) for _, other in self._hyperparameters):
            raise TraceError(
                f"{type(settings[self.group].pipeline.rule).__name__} must call ops.total in the same way, and have "
                "the same formulas for its shared slots, in every group and for every shape of parameter"
            )

    def check(self, settings: Sequence[Settings]) -> None:
        own = settings[self.group]
        for (group, _), indices in self._hyperparameters.items():
            for first, other in zip(self._hyperparameters[self.group, self.program], indices, strict=True):
                a, b = own.hyperparameters[first], settings[group].hyperparameters[other]
                if a is not b and not any(isinstance(x, torch.Tensor) and not x.is_cpu for x in (a, b)) and a != b:
                    raise ValueError(
                        f"{_field(own, first)} goes into numbers that all of {type(own.pipeline.rule).__name__}'s "
                        f"parameters share, so every group must have the same; got {a} and {b}"
                    )

    def new_values(
        self, hyperparameters: Sequence[Value], shared: Sequence[Value], device: torch.device
    ) -> list[torch.Tensor]:
        """`hyperparameters` are those of `self.group`, and `shared` is as a launcher's."""

        def given(node: Node, args: list[Value]) -> Value:
            if args:
                return operations.operate(node, args)
            known = {"hyperparameter": hyperparameters, "shared": shared}.get(node.op)
            return operations.scalar(node, node.detail if known is None else known[node.detail], device)

        return operations.evaluate(list(self.program.shared_stores.values()), given)


def _field(settings: Settings, index: int) -> str:
    """The name of the rule's field that has the number at `index`."""
    marks = map(complex, itertools.count())  # no other value of a field is one
    rule = fields.join(settings.kernel_key, marks.__next__).rule
    leaves = {name: whole.leaves(value) for name, value in fields.of(rule).items()}
    return next(name for name in leaves if any(type(x) is complex and x == index for x in leaves[name]))
