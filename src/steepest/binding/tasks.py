"""Parameters on their way through a procedure that stops between passes, on the kernels or on the torch back end."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from steepest.backends import table
from steepest.backends.torch import norms as torch_backend
from steepest.backends.torch import operations
from steepest.binding import whole_calls
from steepest.binding.geometry import Geometry
from steepest.binding.kernels import Launched
from steepest.binding.operands import Operands
from steepest.binding.whole_calls import Party
from steepest.compiler.program import LAST, OldPass, Program, Stage, Sum, WholeCall
from steepest.formats.entries import GRAD, PARAM, STEP
from steepest.trace.graph import Buffer, Value

_HUGE = 1 << 22  # bytes


class Selection:
    """Some of a task's sums, each after its row's place in the task. It is kept from step to step."""

    def __init__(self, sums: Sequence[tuple[int, Sum]]) -> None:
        self.sums = sums
        self.positions: torch.Tensor | None = None  # in the task's own memory, once that has looked them up


class Task(abc.ABC):
    """One step of some rows.

    Args:
        key: Is the same at the next step, if the rows are.
        indices: Of the rows in the plan, with a gradient or not.
        count: That of one of the rows that have one, if any has.
    """

    device: torch.device
    hyperparameters: Sequence[Value]  # of its group
    parties: dict[int, Party]  # of its whole functions, by their places in `indices`

    def __init__(self, key: Hashable, program: Program, indices: Sequence[int], count: torch.Tensor | None) -> None:
        self.key, self.program, self.indices, self.count = key, program, indices, count
        self._done = 0

    def advance(self, until: Stage) -> None:
        """Do what is left of the turns up to that one. Only `LAST` writes to the weights and the state."""
        while call := self.reach_call(until):
            whole_calls.run(call, list(self.parties.values()), self.hyperparameters, self.device)
            self.leave_call()

    def reach_call(self, until: Stage) -> WholeCall | None:
        """As `advance`, but stop before a whole function, and return that."""
        actions, stop = self.program.actions, self._done
        while stop < len(actions) and isinstance(actions[stop], OldPass) and actions[stop].stage <= until:
            stop += 1
        if stop > self._done:
            calls = sum([isinstance(each, WholeCall) for each in actions[:stop]])
            self._run(self._done - calls, stop - calls)
            self._done = stop
        if stop == len(actions):
            for party in self.parties.values():  # their memory serves the next task
                party.tensors.clear()
            return None
        return action if isinstance(action := actions[stop], WholeCall) and action.stage <= until else None

    def leave_call(self) -> None:
        """The parties have its results."""
        self._done += 1

    @abc.abstractmethod
    def _run(self, start: int, stop: int) -> None:
        """These of the procedure's passes."""

    @abc.abstractmethod
    def read(self, selection: Selection) -> torch.Tensor:
        """The values of these sums, one after the other, each in row-major order."""

    @abc.abstractmethod
    def write(self, selection: Selection, values: torch.Tensor) -> None:
        """The reverse of `read`."""


class KernelTask(Task):
    """A batch.

    Args:
        states: By the place in the batch of each row that has a gradient. One is enough without whole functions.
    """

    def __init__(self, launched: Launched, states: dict[int, Any], hyperparameters: Sequence[Value]) -> None:
        self._launcher, self._number, self._scratch = launched
        scratch, self.hyperparameters, self.device = launched.scratch, hyperparameters, launched.scratch.memory.device
        super().__init__(
            scratch, scratch.program, scratch.indices, next((each[STEP] for each in states.values()), None)
        )
        self._ticket = object()
        self.parties = {}
        for row, state in states.items() if scratch.program.calls else ():
            geometry = scratch.geometries[row]
            self.parties[row] = Party({name: state[name] for name, _ in geometry.opaque}, geometry)

    def _run(self, start: int, stop: int) -> None:
        for index in range(start, stop) if self.parties else ():
            self._address(index)
        self._launcher.run(self._number, start, stop, self._ticket)

    def _address(self, index: int) -> None:
        """Give a pass the memory for the arguments that it writes, and the results that it reads."""
        program, addresses = self.program, {}
        passed = {buffer.name: buffer for buffer in program.passed}
        late = {*passed, *(result.buffer.name for call in program.calls for result in call.results)}
        for buffer in program.passes[index].pass_.buffers:
            if buffer.name in late:
                addresses[buffer] = own = [0] * len(self.indices)
                for row, party in self.parties.items():
                    if buffer.name in passed:
                        party.tensors[buffer.name] = _empty(passed[buffer.name], party.geometry, self.device)
                    own[row] = party.tensors[buffer.name].data_ptr() or table.EMPTY
        if addresses:
            self._launcher.readdress(self._number, index, addresses)

    def _positions(self, selection: Selection) -> torch.Tensor:
        if selection.positions is None:
            positions = np.concatenate([self._scratch.positions(row, each.buffer) for row, each in selection.sums])
            selection.positions = torch.from_numpy(positions).to(self.device, non_blocking=True)
        return selection.positions

    def read(self, selection: Selection) -> torch.Tensor:
        return self._scratch.memory.index_select(0, self._positions(selection))

    def write(self, selection: Selection, values: torch.Tensor) -> None:
        self._scratch.memory.index_copy_(0, self._positions(selection), torch_backend.moved(values, self.device))


def _empty(buffer: Buffer, geometry: Geometry, device: torch.device) -> torch.Tensor:
    """NumPy asks Linux for huge pages, and torch does not: faulting small ones in costs more than filling them."""
    _, dtype, level = buffer
    size = geometry.size(level)
    if device.type == "cpu" and size * dtype.itemsize >= _HUGE:
        memory = torch.from_numpy(np.empty(size, f"f{dtype.itemsize}"))
    else:
        memory = torch.empty(size, dtype=dtype, device=device)
    return memory.as_strided(level.shape(geometry.shape), geometry.strides(level))


class TensorTask(Task):
    """One parameter of the torch back end. `shared` is as a launcher's, and is filled in as the step goes on."""

    def __init__(
        self,
        index: int,
        operands: Operands,
        program: Program,
        hyperparameters: Sequence[Value],
        shared: Sequence[Value],
        norm: Value,
    ) -> None:
        super().__init__((index, program), program, [index], operands.state[STEP])
        self._targets = {PARAM: operands.param, **operands.state}
        tensors = {GRAD: operands.grad, **self._targets}
        if torch.is_grad_enabled():  # the backward pass needs the values that are about to be overwritten
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self._party = Party(tensors, Geometry.of(operands, program.buffers))
        self.device, self.hyperparameters, self.parties = operands.param.device, hyperparameters, {0: self._party}
        self._row = operations.Row(tensors, hyperparameters, shared, operands.seed, operands.whole_shape(), norm)

    def _run(self, start: int, stop: int) -> None:
        for stage, domain, pass_ in self.program.passes[start:stop]:
            results = operations.run(pass_, self._row, domain.shape(self._party.geometry.shape))
            if stage == LAST:
                torch_backend.store(self._targets, results)
            else:
                self._party.tensors.update(results)

    def read(self, selection: Selection) -> torch.Tensor:
        return torch.cat([self._party.tensors[each.buffer.name].reshape(-1) for _, each in selection.sums])

    def write(self, selection: Selection, values: torch.Tensor) -> None:
        tensors, names = self._party.tensors, [each.buffer.name for _, each in selection.sums]
        for name, part in zip(names, values.split([tensors[name].numel() for name in names]), strict=True):
            tensors[name] = torch_backend.moved(part, tensors[name].device).view(tensors[name].shape)
