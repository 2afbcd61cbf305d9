"""The step of parameters that stop between passes: for a whole function, for each other, or for other ranks."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from steepest.backends.torch import norms as torch_backend
from steepest.binding.inputs import Inputs
from steepest.binding.kernels import Launched, Launchers
from steepest.binding.operands import Axis, Operands
from steepest.binding.tasks import KernelTask, Task, TensorTask
from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import BEFORE_LAST, LAST, Program, Stage
from steepest.compiler.tracing import Settings
from steepest.distributed.all_reduce import GlobalSum, Peers, ShardReduction
from steepest.distributed.owners import Owners
from steepest.interrupts import on_interrupt
from steepest.runtime.shared_slots import SharedSlots
from steepest.trace.graph import TraceError, Value


def outlines(peers: Peers, groups: Sequence[int], settings: Sequence[Settings]) -> dict[int, Program]:
    """The procedure of every parameter, which the ranks agree on whichever gradients each has."""
    found = {}
    for index, param in enumerate(peers.params):
        # One that the rule cannot take raises when it is stepped, and may never be.
        with contextlib.suppress(TraceError, ValueError):
            if not torch.nn.parameter.is_lazy(param):
                found[index] = settings[groups[index]].outline(param.shape, param.device)
    return found


class Lockstep:
    """Takes all of them from meeting to meeting. It lasts as long as `launchers` and the procedures do.

    Args:
        programs: By the parameters' indices.
        groups: Of each index.
        replicas: The ranks that have copies of the plain tensors, if they are to share the whole functions.
    """

    def __init__(
        self,
        launchers: Launchers,
        programs: Mapping[int, Program],
        groups: Sequence[int],
        settings: Sequence[Settings],
        peers: Peers | None,
        replicas: Axis | None,
        device: torch.device,
    ) -> None:
        self._launchers, self._peers, self._device = launchers, peers, device
        self._launched, self.has_calls = launchers.stopping, any(each.calls for each in programs.values())
        self._owners = Owners(functools.partial(_spread, peers, replicas)) if peers or replicas else None
        self._meetings: list[ShardReduction | GlobalSum] = [*ShardReduction.all_of(programs, peers)] if peers else []
        uses = [(groups[index], program) for index, program in programs.items() if program.is_coupled]
        if peers and settings and not peers.params:  # it has no share in a total, but the others wait for it
            uses = [(0, each) for each in [settings[0].outline((2, 2), device)] if each.is_coupled]
        self._shared = SharedSlots(uses, settings) if uses else None
        totals = self._shared.program.totals if self._shared else ()
        for stage in dict.fromkeys(totals):
            hyperparameters = [number for number, own in enumerate(totals) if own == stage]
            self._meetings.append(GlobalSum(stage, hyperparameters, len(groups), peers, device))
        self._meetings.sort(key=lambda all_reduce: all_reduce.stage)

    def step(
        self,
        inputs: Inputs,
        apart: Mapping[int, tuple[Operands, Program]],
        settings: Sequence[Settings],
        stats: GradSummary,
        norms: Mapping[int, torch.Tensor],
        skipped: torch.Tensor | None,
    ) -> None:
        """`apart` has the rows of the torch back end, and `norms` theirs. `skipped` is None where a step cannot be."""
        if skipped is not None and skipped.is_cpu and not self._owners and skipped:
            return  # which spares the whole functions
        shared: list[Value] = list(stats)
        tasks: list[Task] = [self._task(each, inputs, settings) for each in self._launched]
        tasks += [
            TensorTask(i, *row, settings[row[0].group].hyperparameters, shared, norms.get(i))
            for i, row in apart.items()
        ]
        tasks = sorted([task for task in tasks if task.count is not None], key=lambda task: task.indices[0])
        if not (tasks or self._peers):
            return
        if self._shared is None:
            self._meet(tasks, shared)
            self._advance(tasks, LAST)
            return
        coupling, hyperparameters = self._shared, settings[self._shared.group].hyperparameters
        slots = self._begin_shared(coupling, inputs, settings, shared)

        def prepare() -> dict[str, torch.Tensor]:
            self._meet(tasks, shared)
            self._advance(tasks, BEFORE_LAST)
            new = coupling.new_values(hyperparameters, shared, self._device)
            return {name: torch_backend.stored(x, slots[name], skipped) for name, x in zip(slots, new, strict=True)}

        _all_or_nothing(tasks, slots, prepare)

    def _advance(self, tasks: Sequence[Task], until: Stage) -> None:
        if self._owners:
            self._owners.serve(tasks, until)
        for task in tasks:
            task.advance(until)

    def _meet(self, tasks: Sequence[Task], shared: list[Value]) -> None:
        for all_reduce in self._meetings:
            self._advance(tasks, all_reduce.stage)
            if isinstance(all_reduce, ShardReduction):
                all_reduce.hold(tasks)
                continue
            for number, total in zip(all_reduce.numbers, all_reduce.hold(tasks), strict=True):
                shared[len(GradSummary._fields) + number] = total
                self._launchers.share_coupled(number, total[None])

    def _task(self, launched: Launched, inputs: Inputs, settings: Sequence[Settings]) -> KernelTask:
        scratch = launched.scratch
        active = (row for row, index in enumerate(scratch.indices) if inputs.grads[index] is not None)
        rows = list(active) if scratch.program.calls else list(itertools.islice(active, 1))
        states = [inputs.states[i] for i in inputs.state_indices([scratch.indices[row] for row in rows])]
        return KernelTask(launched, dict(zip(rows, states, strict=True)), settings[scratch.group].hyperparameters)

    def _begin_shared(
        self, coupling: SharedSlots, inputs: Inputs, settings: Sequence[Settings], shared: list[Value]
    ) -> dict[str, torch.Tensor]:
        """Give every row the shared slots as they are before the step, and return their tensors."""
        coupling.check(settings)
        slots, totals = inputs.shared(coupling.names, settings[coupling.group], self._device), coupling.program.totals
        shared += [None] * len(totals)
        if slots:
            old = torch.stack([torch_backend.moved(slot.reshape(()), self._device) for slot in slots.values()])
            shared += old.unbind()
            self._launchers.share_coupled(len(totals), old)
        return slots


def _spread(peers: Peers | None, replicas: Axis | None, index: int) -> tuple[list[Axis], torch.device | None]:
    if peers and (shard := peers.shard(index)):
        return shard.axes(), peers.device
    return [replicas] if replicas else [], None


def _all_or_nothing(
    tasks: Sequence[Task], slots: Mapping[str, torch.Tensor], prepare: Callable[[], dict[str, torch.Tensor]]
) -> None:
    """Run the last passes, and give the shared slots the values that `prepare` returns.

    From the first write on, an interrupt finishes the step. A task's count then tells whether it has run.
    """
    counts = [task.count.detach() for task in tasks if task.count is not None]
    before = torch._foreach_mul(counts, 1) if counts else []
    values = None if any(task.program.writes_early for task in tasks) else prepare()

    def finish(is_resumed: bool = True) -> None:
        nonlocal values
        values = prepare() if values is None else values  # not again once a task has ended, and freed its sums
        for task, count, old in zip(tasks, counts, before, strict=True):
            if not is_resumed or torch.equal(count, old):
                task.advance(LAST)
        if slots:
            torch_backend.store(slots, values)

    with on_interrupt(finish):
        finish(is_resumed=False)
