"""What serves a plan's parameters, or one of them, until a record changes or a tensor moves."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch

from steepest.binding.inputs import Inputs
from steepest.binding.kernels import KernelLauncher
from steepest.binding.launcher import Launcher, Record, Route, SparseMode
from steepest.binding.tensors import TensorLauncher, layout_of
from steepest.guard.guard import Guard
from steepest.runtime import gather
from steepest.runtime.actions import Actions, Layout
from steepest.tensors.devices import refuse_capture

SHARES_MEMORY = Route("torch", "it shares memory with another parameter", expected=False)


class Step:
    """Has a launcher for each back end, device and bucket, and one for each table that is stepped by rows.

    Args:
        starts: Where each group's hyperparameters start, and lastly how many there are.
    """

    def __init__(
        self, records: Mapping[int, Record], guard: Guard, layout: Layout, starts: Sequence[int], inputs: Inputs
    ) -> None:
        self._layout, self._starts, self._records = layout, starts, dict(records)
        overlaps = guard.overlaps(inputs)  # these go in turn, as in torch
        for first, second in overlaps:
            if first == second and records[first].route.backend != "torch":
                raise ValueError(f"{inputs.name(first)} and its slots must each have their own memory: clone them")
        alone = {index for pair in overlaps for index in pair}
        self.rerouted = {index for index in alone if records[index].route.backend != "torch"}
        for index in self.rerouted:
            mode = SparseMode.GATHERED if records[index].route.mode is SparseMode.ROWS else records[index].route.mode
            self._records[index] = records[index]._replace(route=SHARES_MEMORY._replace(mode=mode))

        self._tables: dict[int, Route] = {}
        self._gathered: dict[int, dict[Hashable, Launcher]] = {}  # by the shape of the copies
        self._copies: dict[int, dict[object, torch.Tensor]] = defaultdict(dict)
        by_launcher: dict[tuple[str, torch.device, int, object], dict[int, Record]] = defaultdict(dict)
        for index, record in self._records.items():
            backend, _, _, mode = record.route
            if mode is SparseMode.ROWS or mode is SparseMode.GATHERED:
                self._tables[index] = record.route
            if mode is SparseMode.GATHERED:
                self._gathered[index] = {}
            else:
                by_launcher[backend, record.device, record.bucket, index in self._tables and (index,)][index] = record
        has_ranks, has_replicas = layout.ranks is not None, layout.replicas is not None
        self._launchers: list[Launcher] = [
            TensorLauncher(own, alone, has_replicas)
            if next(iter(own.values())).route.backend == "torch"
            else KernelLauncher(own, guard.addresses, guard.grad_addresses, starts, has_ranks, has_replicas)
            for own in by_launcher.values()
        ]
        self._varying = [index for launcher in self._launchers for index in launcher.varying]
        self._devices = [device for _, device, _, _ in by_launcher]
        self._can_move = not (alone or self._tables)
        self.is_light = all(x.route.backend == "llvm" and x.geometry is None for x in self._records.values())
        self._key: object = None
        self._actions: Actions | None = None

    def move(self, guard: Guard, inputs: Inputs) -> bool:
        """Whether it could follow its tensors to their new addresses. A captured graph must keep the old ones."""
        if not self._can_move or (self._actions and self._actions.is_captured) or guard.overlaps(inputs):
            return False
        for device in self._devices:
            refuse_capture(device)
        for launcher in self._launchers:
            launcher.move(guard.addresses)
        return True

    def actions(self, inputs: Inputs) -> Actions:
        """The kernels leave out a parameter without a gradient by themselves. Anything else may need another list."""
        if self._actions and not (self._varying or self._gathered):
            return self._actions
        gathered = [self._gathering(index, inputs) for index in self._gathered if index in inputs.sparse]
        others = [index for index in inputs.operands if index not in self._gathered]
        unguarded = [layout_of(inputs.tensors(index), self._records[index].program) for index in others]
        key = [inputs.grads[index] is None for index in self._varying], unguarded, gathered
        if self._actions is None or key != self._key:
            for device in self._devices:
                refuse_capture(device)
            self._actions = None  # the old memory goes first
            self._actions, self._key = Actions([*self._launchers, *gathered], self._layout, inputs, self._tables), key
        return self._actions

    def _gathering(self, index: int, inputs: Inputs) -> Launcher:
        record, launchers = self._records[index], self._gathered[index]
        copies = gather.prepare(index, record, inputs, self._copies[index])
        if (shape := copies.param.shape) not in launchers:
            own = {index: Record.of(copies, record.route, record.program)}
            is_torch = record.route.backend == "torch"
            launchers[shape] = TensorLauncher(own, ()) if is_torch else KernelLauncher.of(own, inputs, self._starts)
        elif isinstance(launcher := launchers[shape], KernelLauncher):
            launcher.follow(inputs)
        return launchers[shape]
