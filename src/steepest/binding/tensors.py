"""Binds programs to the torch back end."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence

import torch

from steepest.backends.torch import executor, norms, pieces
from steepest.backends.torch.pieces import Single, Stack, Workspace
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Action, Batch, Launcher, Norms, Record, Sums, in_a_call, split
from steepest.compiler.program import Program, Result
from steepest.formats.entries import GRAD, PARAM
from steepest.tensors import layout
from steepest.tensors.devices import moved, takes_at_once, widest_float, without_autocast
from steepest.trace.graph import Buffer, Level
from steepest.trace.passes import LAST


class TensorLauncher(Launcher):
    """Keeps memory for a pack of each batch, but none of the caller's tensors.

    Args:
        alone: The indices that are to be stepped one after the other, and as autograd and transforms can follow.
    """

    def __init__(self, records: Mapping[int, Record], alone: Container[int], has_replicas: bool = False) -> None:
        self._records, self._alone, self._has_replicas = records, alone, has_replicas
        self.bucket, self.varying = next(iter(records.values())).bucket, list(records)
        self._norms: dict[int, torch.Tensor] = {}
        self._workspace = Workspace()

    def batches(self, inputs: Inputs) -> list[Batch]:
        batches, alike = list[Batch](), defaultdict[tuple[Program, int], dict[int, Record]](dict)
        for index, record in self._records.items():
            if inputs.grads[index] is None:
                continue
            if index in self._alone or torch.is_grad_enabled() or not _can_join(inputs.tensors(index), record.program):
                batches.append(_TensorBatch({index: record}, self._norms, inputs, None))
            else:
                alike[record.program, record.group][index] = record
        for (program, _), records in alike.items():
            if program.is_elementwise:
                parts = [dict(sorted(records.items(), key=lambda x: not pieces.is_small(x[1].size, x[1].device)))]
            else:
                parts = [*split(records, self._has_replicas, in_a_call if program.calls else pieces.in_a_stack)]
            batches += [_TensorBatch(part, self._norms, inputs, self._workspace) for part in parts]
        return batches

    def first_actions(self, needs_norm: bool, by_tensor: bool) -> list[Action]:
        return [self._measure] if needs_norm else []

    def _measure(self, inputs: Inputs) -> None:
        operands, active = inputs.operands, [index for index in self._records if inputs.grads[index] is not None]
        grads = [operands[index].grad if index in operands else inputs.grads[index] for index in active]
        self._norms.clear()
        self._norms.update(zip(active, norms.tensor_norms(grads), strict=True))

    def norm(self) -> torch.Tensor:
        return norms.total_norm(list(self._norms.values()))

    def norms(self, by_tensor: bool) -> Norms:
        norms = list(self._norms.values())
        return Norms(list(self._norms), torch.stack(norms) if norms else torch.zeros(0, dtype=torch.float64), None)

    def set_norms(self, norms: Mapping[int, torch.Tensor]) -> None:
        self._norms.update({index: norms[index] for index in self._norms})


def layout_of(tensors: Mapping[str, torch.Tensor], program: Program) -> Hashable:
    """Whatever decides a parameter's place in a batch, beside its record."""
    can_join = _can_join(tensors, program)
    return tensors[PARAM].shape, can_join, can_join and all(map(torch.Tensor.is_contiguous, tensors.values()))


def _can_join(tensors: Mapping[str, torch.Tensor], program: Program) -> bool:
    scalars = [tensors[buffer.name] for buffer in program.buffers if buffer.level is Level.TENSOR]
    is_alike = all(not scalar.ndim and scalar.device == tensors[PARAM].device for scalar in scalars)
    return is_alike and all(layout.is_ordinary(tensors[buffer.name]) for buffer in program.buffers)


class _TensorBatch(Batch):
    def __init__(
        self,
        records: Mapping[int, Record],
        norms: Mapping[int, torch.Tensor],
        inputs: Inputs,
        workspace: Workspace | None,
    ) -> None:
        first = next(iter(records.values()))
        program, device, geometry = first.program, first.device, first.geometry
        super().__init__(program, records, program.must_wait(bool(geometry and geometry.is_sharded)))
        self._norms, self._workspace, self.lead = norms, workspace, (len(records),) if len(records) > 1 else ()
        self._seeds: int | torch.Tensor = first.seed
        if self.lead:
            seeds = torch.tensor([record.seed for record in records.values()], dtype=torch.int32, device="cpu")
            self._seeds = seeds.to(device, non_blocking=takes_at_once(device))
        is_packed = workspace and program.is_elementwise
        self._pieces = pieces.of([*map(inputs.tensors, records)], program.passes[0]) if is_packed else None

    def passes(self, start: int, stop: int) -> list[Action]:
        return [functools.partial(self._run, start, stop)]

    def release(self, inputs: Inputs) -> None:
        inputs.scratch.pop((self, LAST), None)
        super().release(inputs)

    def _run(self, start: int, stop: int, inputs: Inputs) -> None:
        targets = [*map(inputs.tensors, self.indices)]
        with without_autocast(self.device):
            if (run := inputs.scratch.get((self, LAST))) is None:
                run = self._begun(start, stop, targets, inputs)
            run.finish()
        if run.gauges is not None:
            inputs.gauges[tuple(self.indices)] = run.gauges
        if results := run.results:
            complex_ = {name for name in results if targets[0][name].is_complex()}
            results = results | {name: torch.view_as_complex(results[name].contiguous()) for name in complex_}
            inputs.store(self.indices[0], targets[0], results)

    def _begun(self, start: int, stop: int, params: Sequence[pieces.Tensors], inputs: Inputs) -> executor.Run:
        """Run all but the last of these passes, and the prologue of that one. So far nothing has been written."""
        values, stacks, workspace = self.values(inputs), dict[str, torch.Tensor](), self._workspace
        if not self._workspace:
            params = [{x.name: layout.as_real(params[0][x.name]) for x in self.program.buffers}]
        if inputs.overwrites and torch.is_grad_enabled():  # the backward pass needs the old values
            params = [{name: tensor.clone() for name, tensor in params[0].items()}]
        norms = [self._norms[index] for index in self.indices] if self._norms else []
        hyperparameters = inputs.settings[self.group].hyperparameters
        of_step = hyperparameters, inputs.shared, self._seeds, norms, self.geometry.whole, self.geometry.positions or ()
        given = executor.Given(params, values, *of_step, self.device, workspace)
        for index in range(start, stop):
            pass_ = self.program.passes[index]
            shape = pass_.domain.shape(params[0][GRAD].shape)
            piece = Stack(len(params), shape, stacks, workspace) if workspace and self.lead else Single(0, shape)
            run = executor.Run(pass_, self._pieces or [piece], given)
            if index < stop - 1:
                run.finish()
        if pass_.stage == LAST:
            inputs.scratch[self, LAST] = run
        return run

    def fitted(self, result: Result, value: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        dtype = result.buffer.dtype if result.buffer.level else widest_float(self.device)
        return value.to(self.device).to(dtype, copy=bool(result.slot))  # which may be another slot

    def sums(self, wanted: Sequence[tuple[int, Buffer]]) -> Sums:
        count, device = len(self.indices), self.device
        shapes = {buffer.name: buffer.level.shape(self.geometry.shape) for _, buffer in wanted}
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        runs = [(count * starts[x.name] + place * sizes[x.name], sizes[x.name]) for place, x in wanted]
        positions = torch.cat([torch.arange(at, at + size, device=device) for at, size in runs])

        def flat(inputs: Inputs) -> torch.Tensor:
            return torch.cat([self.values(inputs)[name].reshape(-1) for name in shapes])

        def write(inputs: Inputs, values: torch.Tensor) -> None:
            new = flat(inputs).index_copy(0, positions, moved(values, device))
            for name, part in zip(shapes, new.split([count * size for size in sizes.values()]), strict=True):
                self.values(inputs)[name] = part.view(self.lead + shapes[name])

        return Sums(lambda inputs: flat(inputs).index_select(0, positions), write)
