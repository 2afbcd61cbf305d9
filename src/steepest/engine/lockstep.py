"""The step of parameters that stop between passes: for a whole function, for each other, or for other ranks."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from steepest.backends import torch as torch_backend
from steepest.engine.clipping import GradStats
from steepest.engine.fused import Launched, Launchers
from steepest.engine.inputs import Inputs
from steepest.engine.meetings import Exchange, Peers, Totals
from steepest.engine.operands import Axis, Operands
from steepest.engine.owners import Owners
from steepest.engine.procedure import BEFORE_LAST, LAST, Procedure, Turn
from steepest.engine.shared_slots import SharedSlots
from steepest.engine.tasks import KernelTask, Task, TensorTask
from steepest.engine.tracing import Settings
from steepest.graph import TraceError, Value
from steepest.interrupts import on_interrupt


def outlines(peers: Peers, groups: Sequence[int], settings: Sequence[Settings]) -> dict[int, Procedure]:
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
        procedures: By the parameters' indices.
        groups: Of each index.
        replicas: The ranks that have copies of the plain tensors, if they are to share the whole functions.
    """

    def __init__(
        self,
        launchers: Launchers,
        procedures: Mapping[int, Procedure],
        groups: Sequence[int],
        settings: Sequence[Settings],
        peers: Peers | None,
        replicas: Axis | None,
        device: torch.device,
    ) -> None:
        self._launchers, self._peers, self._device = launchers, peers, device
        self._launched, self.has_calls = launchers.stopping, any(each.calls for each in procedures.values())
        self._owners = Owners(functools.partial(_spread, peers, replicas)) if peers or replicas else None
        self._meetings: list[Exchange | Totals] = [*Exchange.all_of(procedures, peers)] if peers else []
        uses = [(groups[index], procedure) for index, procedure in procedures.items() if procedure.is_coupled]
        if peers and settings and not peers.params:  # it has no share in a total, but the others wait for it
            uses = [(0, each) for each in [settings[0].outline((2, 2), device)] if each.is_coupled]
        self._shared = SharedSlots(uses, settings) if uses else None
        totals = self._shared.procedure.totals if self._shared else ()
        for turn in dict.fromkeys(totals):
            numbers = [number for number, own in enumerate(totals) if own == turn]
            self._meetings.append(Totals(turn, numbers, len(groups), peers, device))
        self._meetings.sort(key=lambda meeting: meeting.turn)

    def step(
        self,
        inputs: Inputs,
        apart: Mapping[int, tuple[Operands, Procedure]],
        settings: Sequence[Settings],
        stats: GradStats,
        norms: Mapping[int, torch.Tensor],
        skipped: torch.Tensor | None,
    ) -> None:
        """`apart` has the rows of the torch back end, and `norms` theirs. `skipped` is None where a step cannot be."""
        if skipped is not None and skipped.is_cpu and not self._owners and skipped:
            return  # which spares the whole functions
        shared: list[Value] = list(stats)
        tasks: list[Task] = [self._task(each, inputs, settings) for each in self._launched]
        tasks += [TensorTask(i, *row, settings[row[0].group].numbers, shared, norms.get(i)) for i, row in apart.items()]
        tasks = sorted([task for task in tasks if task.count is not None], key=lambda task: task.indices[0])
        if not (tasks or self._peers):
            return
        if self._shared is None:
            self._meet(tasks, shared)
            self._advance(tasks, LAST)
            return
        coupling, numbers = self._shared, settings[self._shared.group].numbers
        slots = self._begin_shared(coupling, inputs, settings, shared)

        def prepare() -> dict[str, torch.Tensor]:
            self._meet(tasks, shared)
            self._advance(tasks, BEFORE_LAST)
            new = coupling.new_values(numbers, shared, self._device)
            return {name: torch_backend.stored(x, slots[name], skipped) for name, x in zip(slots, new, strict=True)}

        _all_or_nothing(tasks, slots, prepare)

    def _advance(self, tasks: Sequence[Task], until: Turn) -> None:
        if self._owners:
            self._owners.serve(tasks, until)
        for task in tasks:
            task.advance(until)

    def _meet(self, tasks: Sequence[Task], shared: list[Value]) -> None:
        for meeting in self._meetings:
            self._advance(tasks, meeting.turn)
            if isinstance(meeting, Exchange):
                meeting.hold(tasks)
                continue
            for number, total in zip(meeting.numbers, meeting.hold(tasks), strict=True):
                shared[len(GradStats._fields) + number] = total
                self._launchers.share_coupled(number, total[None])

    def _task(self, launched: Launched, inputs: Inputs, settings: Sequence[Settings]) -> KernelTask:
        scratch = launched.scratch
        active = (row for row, index in enumerate(scratch.indices) if inputs.grads[index] is not None)
        rows = list(active) if scratch.procedure.calls else list(itertools.islice(active, 1))
        states = [inputs.states[i] for i in inputs.state_indices([scratch.indices[row] for row in rows])]
        return KernelTask(launched, dict(zip(rows, states, strict=True)), settings[scratch.group].numbers)

    def _begin_shared(
        self, coupling: SharedSlots, inputs: Inputs, settings: Sequence[Settings], shared: list[Value]
    ) -> dict[str, torch.Tensor]:
        """Give every row the shared slots as they are before the step, and return their tensors."""
        coupling.check(settings)
        slots, totals = inputs.shared(coupling.names, settings[coupling.group], self._device), coupling.procedure.totals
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
    values = None if any(task.procedure.writes_early for task in tasks) else prepare()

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
