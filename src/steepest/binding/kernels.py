"""Binds programs to the kernels of LLVM or Triton, through tables of addresses."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, cast

import numpy as np
import torch

from steepest import internals
from steepest.backends import sparse_rows, table
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Action, Batch, Launcher, Norms, Record, SparseMode, Sums, in_a_call, split
from steepest.binding.scratch import BatchTable
from steepest.compiler import positions
from steepest.compiler.clipping import GradSummary
from steepest.compiler.early_stores import with_early_stores
from steepest.compiler.program import Program, Result
from steepest.formats.entries import GRAD
from steepest.tensors import layout
from steepest.tensors.devices import moved
from steepest.trace.graph import Buffer, Level, Value
from steepest.trace.passes import Pass

_HUGE = 1 << 22  # bytes


class KernelLauncher(Launcher):
    """Holds addresses and none of the caller's tensors. A table that is stepped by its sparse rows has one to itself.

    Args:
        addresses: At each index, the address of the parameter and then those of its state.
        grads: Where the address of each gradient will be on every step, or 0.
        starts: Where each group's hyperparameters start, and lastly how many there are.
        has_peers: Whether other ranks have parts of the gradient.
        has_replicas: Whether other ranks share the whole functions of plain tensors.
    """

    reads_own_norm = True
    _followed: object = None

    def __init__(
        self,
        records: Mapping[int, Record],
        addresses: np.ndarray,
        grads: np.ndarray,
        starts: Sequence[int],
        has_peers: bool = False,
        has_replicas: bool = False,
    ) -> None:
        (backend, _, _, mode), _, device, _, _, self.bucket, _, _ = next(iter(records.values()))
        self._is_sparse = mode is SparseMode.ROWS
        cls = _native_launcher(backend, self._is_sparse)
        by_program: dict[tuple[Program, int, int], dict[int, Record]] = defaultdict(dict)
        for index, record in records.items():
            dims, runs = (len(x.dims), len(x.places()) // 2) if (x := record.geometry) else (0, 0)
            by_program[record.program, dims, runs][index] = record
        self._tables: list[BatchTable] = []
        for (program, dims, runs), alike in by_program.items():
            program = variant(program, dims, runs, stores_early=backend == "llvm" and not has_peers)
            for own in split(alike, has_replicas, in_a_call) if program.calls else [alike]:
                self._tables.append(BatchTable(program, own, addresses, starts, cls.run_bytes))
        self._indices = [index for each in self._tables for index in each.records]
        self.varying = [index for each in self._tables if each.program.calls for index in each.records]
        coupled = max([len(program.totals) + len(program.shared_stores) for program, *_ in by_program])
        shared = torch.zeros(len(GradSummary._fields) + coupled, dtype=torch.float64, device=device)
        self._native: table.Launcher = cls([each.batch for each in self._tables], starts[-1], shared)
        self._norm, self.host_norm = shared[0], shared.numpy().data if shared.is_cpu else None
        self._grads, self._places, self._run = grads, np.array(self._indices), None
        if self._indices == list(range(first := self._indices[0], stop := first + len(records))):
            self._run = self._native.grads.data, grads[first:stop].data  # NumPy is slow to copy a few

    @staticmethod
    def of(records: Mapping[int, Record], inputs: Inputs, starts: Sequence[int] = (0, 0)) -> "KernelLauncher":
        """For tensors that no guard follows. They are among the `operands` of `inputs`."""
        found = {index: [*inputs.tensors(index).values()] for index in records}
        addresses = np.zeros((max(found) + 1, max(map(len, found.values()))), np.int64)
        for index, tensors in found.items():
            addresses[index, : len(tensors)] = [tensor.data_ptr() or table.EMPTY for tensor in tensors]
        return KernelLauncher(records, addresses[:, 1:], addresses[:, 0].copy(), starts)

    def follow(self, inputs: Inputs) -> None:
        """For such a launcher of one parameter, whose tensors are now others of the same shapes."""
        (index,) = self._indices
        found = {name: [tensor.data_ptr() or table.EMPTY] for name, tensor in inputs.tensors(index).items()}
        (self._grads[index],) = found.pop(GRAD)
        if found != self._followed:
            self._readdress(0, found)
            self._followed = found

    def move(self, addresses: np.ndarray) -> None:
        for number, own in enumerate(self._tables):
            self._readdress(number, own.addresses_by_name(addresses))

    def _readdress(self, batch: int, found: Mapping[str, Any]) -> None:
        for number, pass_ in enumerate(self._tables[batch].program.passes):
            self._native.readdress(batch, number, {x: found[x.name] for x in pass_.buffers if x.name in found})

    def batches(self, inputs: Inputs) -> list[Batch]:
        batches = [_KernelBatch(self._native, number, each, inputs) for number, each in enumerate(self._tables)]
        return [batch for batch in batches if batch.active or not batch.program.calls]

    def set_hyperparameters(self, hyperparameters: Sequence[Value]) -> None:
        self._native.set_hyperparameters(hyperparameters)

    def first_actions(self, needs_norm: bool, by_tensor: bool) -> list[Action]:
        norms: list[Action] = [self._native.bind_norm()] if needs_norm else []
        return [self._take, *norms, *[lambda _: self._native.measure_each()] * by_tensor]

    def _take(self, inputs: Inputs) -> None:
        if self._run:
            self._run[0][:] = self._run[1]
        else:
            self._native.grads[:] = self._grads[self._places]
        if self._is_sparse:
            found = inputs.sparse.get(self._indices[0])
            cast(sparse_rows.Launcher, self._native).take(found.rows.words() if found else sparse_rows.NO_WORDS)

    def norm(self) -> torch.Tensor:
        return self._norm

    def norms(self, by_tensor: bool) -> Norms:
        if not by_tensor:
            self._native.measure_each()
        return Norms(self._indices, self._native.norms.clone(), self._native.grads.copy())

    def set_norms(self, norms: Mapping[int, torch.Tensor]) -> None:
        own = self._native.norms
        zero = own.new_zeros(())
        own.copy_(torch.stack([moved(norms.get(index, zero), own.device) for index in self._indices]))

    def share(self, positions: Sequence[int], inputs: Inputs) -> None:
        shared = self._native.shared
        for position in positions if positions and positions[-1] < shared.shape[0] else ():
            target, value = shared[position], inputs.shared[position]
            if isinstance(value, torch.Tensor):
                target.copy_(value.reshape(()), non_blocking=not target.is_cpu)
            else:
                target.fill_(value)


def _native_launcher(backend: str, is_sparse: bool) -> type[table.Launcher]:
    """Imported on first use: LLVM and Triton are slow to load, and Triton may be missing."""
    found: type[table.Launcher] = import_module(f"steepest.backends.{backend}.{'sparse_' * is_sparse}launcher").Launcher
    return found


def variant(program: Program, dims: int, runs: int, stores_early: bool) -> Program:
    """`dims`: as in a `Pass`. `runs`: how many lead to the elements' positions."""
    if (key := (dims, runs, stores_early)) not in program.variants:
        own = with_early_stores(program) if stores_early else program
        strided = {x: dataclasses.replace(x, dims=dims) for x in own.passes if dims and x.domain is Level.ELEMENT}
        parts = [positions.from_offsets(strided.get(x, x), runs) if isinstance(x, Pass) else x for x in own.parts]
        program.variants[key] = dataclasses.replace(own, parts=tuple(parts))
    return program.variants[key]


class _KernelBatch(Batch):
    def __init__(self, native: table.Launcher, number: int, own: BatchTable, inputs: Inputs) -> None:
        super().__init__(own.program, own.records, own.must_wait)
        self._native, self._number, self._table, self.has_values = native, number, own, bool(own.program.calls)
        # The kernels leave out those without a gradient by themselves, but a whole function must not get them.
        called = self.indices if own.program.calls else ()
        self.active = [place for place, index in enumerate(called) if inputs.grads[index] is not None]
        self.lead = (len(self.active),) if own.program.calls and len(self.indices) > 1 else ()

    def passes(self, start: int, stop: int) -> list[Action]:
        results = [result.buffer for call in self.program.calls for result in call.results]
        late, actions = {buffer.name: buffer for buffer in (*self.program.passed, *results)}, list[Action]()
        for index, pass_ in enumerate(self.program.passes[start:stop], start):
            if buffers := {x: late[x.name] if x in pass_.stores else None for x in pass_.buffers if x.name in late}:
                actions.append(functools.partial(self._address, index, buffers))
        return [*actions, self._native.bind(self._number, start, stop)]

    def gauging(self) -> list[Action]:
        return [self._gauge] if self.program.passes[-1].gauges else []

    def _gauge(self, inputs: Inputs) -> None:
        inputs.gauges[tuple(self.indices)] = self._native.gauges(self._number)

    def _address(self, index: int, buffers: Mapping[Buffer, Buffer | None], inputs: Inputs) -> None:
        """Give a pass the results that it reads, and memory for the arguments that it writes."""
        values, addresses = self.values(inputs), {}
        for buffer, argument in buffers.items():
            if argument:
                values[buffer.name] = self._empty(argument)
            value, addresses[buffer] = values[buffer.name], [0] * len(self.indices)
            first, stride = value.data_ptr() or table.EMPTY, value.stride(0) * value.itemsize if self.lead else 0
            for position, place in enumerate(self.active):
                addresses[buffer][place] = first + position * stride
        self._native.readdress(self._number, index, addresses)

    def _order(self, level: Level) -> tuple[int, ...]:
        order = self.geometry.order if level else ()
        return (0, *[dim + 1 for dim in order]) if self.lead else order

    def _empty(self, buffer: Buffer) -> torch.Tensor:
        """NumPy asks Linux for huge pages, and torch does not: faulting small ones in costs more than filling them."""
        shape, device = torch.Size(self.lead + buffer.level.shape(self.geometry.shape)), self.device
        if device.type == "cpu" and shape.numel() * buffer.dtype.itemsize >= _HUGE:
            memory = torch.from_numpy(np.empty(shape.numel(), f"f{buffer.dtype.itemsize}"))
        else:
            memory = torch.empty(shape.numel(), dtype=buffer.dtype, device=device)
        return memory.as_strided(shape, layout.dense_strides(shape, self._order(buffer.level)))

    def fitted(self, result: Result, value: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        dtype, level, device = result.buffer.dtype, result.buffer.level, self.device
        order = range(value.ndim) if result.slot else self._order(level)
        is_ready = (value.dtype, value.device) == (dtype, device) and layout.is_plain(value) and level
        # The last pass overwrites the state while it reads the results.
        state = inputs.tensors(self.indices[0]) if self.geometry.opaque else {}
        slots = [internals.storage_id(state[x.name]) for x in self.program.buffers if x.level is Level.OPAQUE]
        if is_ready and layout.has_order(value, order) and internals.storage_id(value) not in slots:
            return value
        return layout.in_order(value, order, dtype, device) if level else moved(value, device).contiguous().clone()

    def sums(self, wanted: Sequence[tuple[int, Buffer]]) -> Sums:
        memory, found = self._table.memory, np.concatenate([self._table.positions(*each) for each in wanted])
        positions = torch.from_numpy(found).to(memory.device, non_blocking=True)
        return Sums(
            lambda _: memory.index_select(0, positions),
            lambda _, values: memory.index_copy_(0, positions, moved(values, memory.device)),
        )
