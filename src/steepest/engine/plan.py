"""A step over many tensors, prepared once and run for as long as they stay where they are."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch

from steepest.backends import torch as torch_backend
from steepest.backends.table import Batch, Launcher, Row
from steepest.engine import eager, routing, stages
from steepest.engine.pipeline import GRAD, Settings, Signals, dtypes_of, trace
from steepest.engine.routing import Item, Route
from steepest.graph import Column, Level, Program, Value

_address = torch.Tensor.data_ptr
_CPU_AND_GPU = {"cpu", "cuda"}


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


class Peers(Protocol):
    """The other processes that hold parts of the gradient."""

    kinds: int

    def total(self, norms: Sequence[torch.Tensor]) -> torch.Tensor:
        """The norm over all processes, from this one's for each kind of item."""


class _Fused:
    """The items that one launcher serves."""

    def __init__(self, launcher: Launcher, indices: list[int], kind: int) -> None:
        self.launcher, self.indices, self.kind = launcher, indices, kind
        self.addresses: list[int] = []
        self._in_order = indices == list(range(len(indices)))

    def point_at(self, grads: Sequence[torch.Tensor]) -> None:
        addresses = list(
            map(_address, grads[: len(self.indices)] if self._in_order else map(grads.__getitem__, self.indices))
        )
        if addresses != self.addresses:
            self.launcher.set_addresses(addresses)
            self.addresses = addresses


class Plan:
    """Holds the addresses of parameters and state. It is the caller's job to drop it when one of them changes.

    It keeps no gradient. Those given to `run` must have the shapes, strides and dtypes of those it was made for.
    With `one_pass`, the items are those of one elementwise pass of a staged rule.
    """

    def __init__(
        self,
        items: Sequence[Item],
        grads: Sequence[torch.Tensor],
        routes: Sequence[Route],
        settings: Sequence[Settings],
        peers: Peers | None = None,
        one_pass: bool = False,
    ) -> None:
        self._devices = {item.param.device.type for item in items}
        if "cuda" in self._devices and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this step would make state or tables, and a CUDA graph would make them anew on every replay: "
                "take one ordinary step, with the same tensors and settings, before the capture"
            )
        self.items, self.routes, self._peers = items, routes, peers
        self._differentiable = any(group.pipeline.differentiable for group in settings)
        starts = list(itertools.accumulate((len(group.numbers) for group in settings), initial=0))
        programs = [functools.cache(functools.partial(trace, group.structure)) for group in settings]
        sorted_: dict[tuple[str, torch.device, int], dict[Program, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._loose: list[int] = []
        staged: dict[int, Item] = {}
        self._written: list[torch.Tensor] = []
        for index, (item, grad, route) in enumerate(zip(items, grads, routes, strict=True)):
            routing.check_writable(item)
            if not one_pass and stages.is_staged(settings[item.group].pipeline, item):
                staged[index] = item
                continue
            # Traced for the torch back end too, so that a faulty rule fails alike everywhere, and before any write.
            program = programs[item.group](tuple(dtypes_of(item.param, grad, item.state).items()))
            if route.backend == "torch":
                self._loose.append(index)
            else:
                sorted_[route.backend, item.param.device, item.kind][program].append(index)
                self._written.append(item.param)

        def row(item: Item) -> Row:
            return Row(
                _size(item.param),
                starts[item.group],
                item.place,
                [_address(item.param), *map(_address, item.state.values())],
            )

        self._fused: list[_Fused] = []
        for (backend, device, kind), by_program in sorted_.items():
            batches = [Batch(program, [row(items[i]) for i in indices]) for program, indices in by_program.items()]
            shared = torch.zeros(len(Signals._fields), dtype=torch.float64, device=device)
            launcher = routing.launcher_class(backend)(batches, starts[-1], shared)
            self._fused.append(_Fused(launcher, list(itertools.chain(*by_program.values())), kind))
        self._staged = stages.batches(staged)
        self._alone = len(self._fused) == 1 and not self._loose and not staged and peers is None
        self._signals = Signals()
        self.adopt(settings)

    def adopt(self, settings: Sequence[Settings]) -> None:
        """Take new numbers. The structures must be those that the plan was made for."""
        self.settings = settings
        self.gate = settings[0].pipeline.gate
        numbers = [number for group in settings for number in group.numbers]
        for part in self._fused:
            part.launcher.set_numbers(numbers)

    def run(self, grads: Sequence[torch.Tensor], loss_scale: Value = 1.0, found_inf: Value = 0.0) -> None:
        if self._devices == _CPU_AND_GPU and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot replay the step of parameters on the CPU: move them to the GPU")
        if self._staged and "cuda" in self._devices and torch.cuda.is_current_stream_capturing():
            name = type(self.settings[0].pipeline.rule).__name__
            raise RuntimeError(f"the step of {name} makes new tables each time, and cannot be captured in a CUDA graph")
        torch.clear_autocast_cache()  # its casts of the weights would outlive the step
        for part in self._fused:
            part.point_at(grads)
            if self.gate.needs_norm:
                part.launcher.measure()
        if self._loose or self._staged or self.gate.loss_scaled or (self.gate.needs_norm and not self._alone):
            with torch.set_grad_enabled(self._differentiable):
                self._share(Signals(self._norm(grads), loss_scale, found_inf))
                self._step_apart(grads)
        self._launch()

    def _launch(self) -> None:
        torch.autograd.graph.increment_version(self._written)
        for part in self._fused:
            part.launcher.run()

    def _step_apart(self, grads: Sequence[torch.Tensor]) -> None:
        for index in self._loose:
            item = self.items[index]
            eager.step_(self.settings[item.group], item, grads[index], self._signals)
        for batch in self._staged:
            items = [self.items[index] for index in batch]
            run = functools.partial(
                self._one_pass, [grads[index] for index in batch], [self.routes[index] for index in batch]
            )
            stages.step_(self.settings[items[0].group].pipeline, items, self._signals, run)

    def _one_pass(self, grads: Sequence[torch.Tensor], routes: Sequence[Route], items: Sequence[Item]) -> None:
        plan = Plan(items, grads, routes, self.settings, one_pass=True)
        for part in plan._fused:
            part.point_at(grads)
        plan._share(self._signals)
        plan._step_apart(grads)
        plan._launch()

    def _norm(self, grads: Sequence[torch.Tensor]) -> Value:
        """Over all launchers, other items and peers. A launcher that is alone has it already."""
        if self._alone or not self.gate.needs_norm:
            return 0.0
        parts: list[list[torch.Tensor]] = [[] for _ in range(self._peers.kinds if self._peers else 1)]
        for part in self._fused:
            parts[part.kind].append(part.launcher.shared[0])
        for index in self._loose:
            parts[self.items[index].kind].append(grads[index])
        unread = defaultdict(list)
        for index in itertools.chain(*self._staged):
            unread[self.items[index].kind, self.routes[index].backend].append(grads[index])
        for (kind, backend), alike in unread.items():
            parts[kind].append(norm(alike, backend))
        norms = list(map(torch_backend.norm, parts))
        return self._peers.total(norms) if self._peers else norms[0]

    def _share(self, signals: Signals) -> None:
        """Give every launcher the norm, and the loss scaler's findings."""
        self._signals = signals
        for part in self._fused:
            shared = part.launcher.shared
            for index, value in enumerate(self._signals):
                if isinstance(value, torch.Tensor):
                    shared[index].copy_(value.reshape(()), non_blocking=not shared.is_cpu)
                elif index and self.gate.loss_scaled:
                    shared[index].fill_(value)

    def signals(self) -> Signals:
        """Those of the last run, as tensors of their own."""
        if self._fused:
            return Signals(*self._fused[0].launcher.shared.clone())
        device = self.items[0].param.device if self.items else torch.device("cpu")
        return eager.signals_on(device, self._signals)


@functools.cache
def _reader(dtype: torch.dtype) -> Program:
    """A program that only names a tensor, for a launcher that is asked for its norm and nothing else."""
    return Program((Column(GRAD, dtype, Level.ELEMENT),), {}, None, torch.float32)


def norm(tensors: Sequence[torch.Tensor], backend: str) -> torch.Tensor:
    """The L2 norm of all the elements of `tensors`, on the kernels where they can read them."""
    parts = []
    sorted_ = defaultdict(list)
    for tensor in tensors:
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        route = routing.route(Item("a parameter", 0, 0, tensor, {}), tensor, "torch" if capturing else backend)
        if route.backend == "torch":
            parts.append(tensor)
        else:
            sorted_[route.backend, tensor.device, tensor.dtype.to_real()].append(tensor)
    for (name, device, dtype), alike in sorted_.items():
        batch = Batch(_reader(dtype), [Row(_size(tensor)) for tensor in alike])
        launcher = routing.launcher_class(name)([batch], 0, torch.zeros(1, dtype=torch.float64, device=device))
        launcher.set_addresses(list(map(_address, alike)))
        launcher.measure()
        parts.append(launcher.shared)
    return torch_backend.norm(parts)
