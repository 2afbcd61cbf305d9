"""The slots that are one number for the whole optimizer, and the totals that they are computed from."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from steepest.backends.torch import operations
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Batch, Launcher
from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.distributed.all_reduce import GlobalSum
from steepest.distributed.ranks import Ranks
from steepest.rules import Rule, fields
from steepest.runtime.statistics import GradStatistics
from steepest.tensors import pytrees
from steepest.tensors.devices import as_scalar, can_be_read, widest_float
from steepest.trace.graph import Node, Value
from steepest.trace.refusals import TraceError


def coupling_problem(rule: Rule) -> str:
    return (
        f"step_in_backward cannot honour {type(rule).__name__}: with ops.total or a shared slot, "
        "it needs every gradient before the first update"
    )


def _outline(program: Program) -> object:
    """What two programs must agree on, but for the values of their fields."""
    places = {node: index for index, node in enumerate(program.shared_formula)}
    formula = [(x.op, None if x.op == "hyperparameter" else x.detail, [places[arg] for arg in x.args]) for x in places]
    return program.totals, [(name, places[node]) for name, node in program.shared_stores.items()], formula


class SharedSlots:
    """One formula serves all parameters, so the groups must agree on it, and on the fields that it reads.

    Args:
        uses: Each coupled program, after the index of a group that has it.
    """

    def __init__(
        self, uses: Sequence[tuple[int, Program]], ranks: Ranks | None, batches: Sequence[Batch], inputs: Inputs
    ) -> None:
        self._read = {use: [x.detail for x in use[1].shared_formula if x.op == "hyperparameter"] for use in uses}
        self._group, self._program = uses[0]
        if any(_outline(other) != _outline(self._program) for _, other in uses[1:]):
            raise TraceError(
                f"{type(inputs.settings[self._group].pipeline.rule).__name__} must call ops.total in the same way, and "
                "have the same formulas for its shared slots, in every group and for every shape of parameter"
            )
        self._ranks, self._device = ranks, ranks.device if ranks else batches[0].device
        self._indices = [index for batch in batches for index in batch.indices]
        self.sums, totals = [], self._program.totals
        for stage in dict.fromkeys(totals):
            numbers = [number for number, own in enumerate(totals) if own == stage]
            self.sums.append(GlobalSum(stage, numbers, len(inputs.params), ranks, batches, self._device))

    @staticmethod
    def of(
        programs: Mapping[int, Program],
        groups: Sequence[int],
        ranks: Ranks | None,
        batches: Sequence[Batch],
        inputs: Inputs,
    ) -> "SharedSlots | None":
        uses = [(groups[index], program) for index, program in programs.items() if program.is_coupled]
        if ranks and inputs.settings and not ranks.params:  # it has no share in a total, but the others wait for it
            uses = [(0, each) for each in [inputs.settings[0].outline((2, 2), ranks.device)] if each.is_coupled]
        if uses and inputs.only is not None:
            raise ValueError(coupling_problem(inputs.settings[0].pipeline.rule))
        return SharedSlots([*dict.fromkeys(uses)], ranks, batches, inputs) if uses else None

    def begin(self, launchers: Sequence[Launcher], inputs: Inputs) -> None:
        """Give every parameter the slots as they are before the step, unless none has a gradient."""
        inputs.shared[len(GradSummary._fields) :] = [None] * len(self._program.totals)
        has_gradient = any(map(operator.is_not, map(inputs.grads.__getitem__, self._indices), itertools.repeat(None)))
        if not (self._program.shared_stores and (has_gradient or self._ranks)):
            return
        self._check(inputs.settings)
        slots, start = inputs.shared_slots(self._group, self._device), len(inputs.shared)
        inputs.scratch[self] = {name: slots[name] for name in self._program.shared_stores}
        inputs.shared += torch.stack([as_scalar(slot, self._device) for slot in inputs.scratch[self].values()]).unbind()
        for launcher in launchers:
            launcher.share(range(start, len(inputs.shared)), inputs)

    def _check(self, settings: Sequence[Settings]) -> None:
        own = settings[self._group]
        for (group, _), indices in self._read.items():
            for first, other in zip(self._read[self._group, self._program], indices, strict=True):
                a, b = own.hyperparameters[first], settings[group].hyperparameters[other]
                if a is not b and not any(isinstance(x, torch.Tensor) and not x.is_cpu for x in (a, b)) and a != b:
                    raise ValueError(
                        f"{_field(own, first)} goes into numbers that all of {type(own.pipeline.rule).__name__}'s "
                        f"parameters share, so every group must have the same; got {a} and {b}"
                    )

    def end(self, skips: Callable[[], GradStatistics | None], inputs: Inputs) -> None:
        if (slots := inputs.scratch.get(self)) is None:
            return
        shared, hyperparameters = inputs.shared, inputs.settings[self._group].hyperparameters
        if can_be_read(numbers := torch.stack(shared[len(GradSummary._fields) :])):  # the host is quicker
            shared = [*shared[: len(GradSummary._fields)], *numbers.tolist()]

        def leaf(node: Node) -> Value:
            given = shared if node.op == "shared" else hyperparameters
            value = node.detail if node.op == "constant" else given[node.detail]
            return value if type(value) in (float, bool) else operations.coefficient(value, self._device)

        values = operations.evaluate(self._program.shared_formula, leaf, widest_float(self._device), self._device)
        skipped = found.skips_all().to(self._device) if (found := skips()) else None
        stores = self._program.shared_stores.items()
        new = {name: operations.stored(values[node], slots[name], skipped) for name, node in stores}
        inputs.store(None, slots, new)


def _field(settings: Settings, index: int) -> str:
    """The name of the rule's field that has the number at `index`."""
    marks = map(complex, itertools.count())  # no other value of a field is one
    rule = fields.join(settings.kernel_key, marks.__next__).rule
    leaves = {name: pytrees.leaves(value) for name, value in fields.of(rule).items()}
    return next(name for name in leaves if any(type(x) is complex and x == index for x in leaves[name]))
