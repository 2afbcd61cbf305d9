"""The step over all of an optimizer's parameters: one plan, which is patched as they and their settings change."""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.binding import kernels, scratch, tensors
from steepest.binding.inputs import Inputs
from steepest.binding.operands import Axis, Operands, Route, SparseMode
from steepest.compiler.clipping import Clipping, GradSummary
from steepest.compiler.early_stores import with_early_stores
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.distributed.all_reduce import Peers
from steepest.formats import average
from steepest.formats.entries import EMA_ROWS
from steepest.guard import compiled
from steepest.guard.cached_checks import Precedents
from steepest.runtime import actions, eager, gather, probe, recovery, routing, sparse, sparse_rows
from steepest.runtime.norms import share_norms
from steepest.runtime.statistics import GradStatistics
from steepest.trace.graph import Value

_SHARES_MEMORY = Route("torch", "it shares memory with another parameter", expected=False)
_NO_LAUNCHERS = kernels.Launchers([], np.zeros((0, 0)), [0])


class _Row(NamedTuple):
    route: Route
    program: Program
    launch: scratch.Row | None  # None: it is stepped by tensor operations
    keys: tuple[str, ...] | None  # of its state. None: it cannot be watched, and is checked on every step

    def moved_to(self, group: int, seed: int) -> "_Row":
        launch = self.launch and scratch.Row(*self.launch[:-2], group, seed)
        return _Row(self.route, self.program, launch, self.keys)


_precedents = Precedents[_Row]()


@functools.cache
def _kind(backend: str, kernel_key: Hashable) -> object:
    """Stands for its arguments, and is quicker to hash."""
    return object()


class Plan:
    """Has a row for each parameter that has had a gradient. It keeps no tensor alive.

    A row is checked in full when it is first used, and again when the watch finds that it has changed.
    Those that it cannot watch, such as tensor subclasses, are checked on every step.

    Args:
        warned: The reasons for a slow step that the user has been told.
        replicas: The ranks that have copies of the plain tensors, if they are to share the whole functions.
    """

    def __init__(self, backend: str, warned: set[str], replicas: Axis | None = None) -> None:
        self._backend, self.warned, self._replicas = backend, warned, replicas
        # The statistics, unless the launchers hold them; and the norms of the rows that they lack.
        self._last: tuple[Clipping, kernels.Launchers, GradSummary | None, dict[int, torch.Tensor]] | None = None
        self.reset()

    def reset(self) -> None:
        """Forget every row and setting."""
        self.settings: Sequence[Settings] = ()
        self.clipping, self._differentiable, self.is_averaged = Clipping(), False, False
        self._kernel_keys: list[Hashable] = []
        self._hyperparameters: list[Value] = []
        self._starts = [0]  # of each group's numbers
        self._groups: list[int] = []  # of each index
        self._peers: Peers | None = None
        self._rows: dict[int, _Row] = {}
        self._watch: compiled.Watch | None = None
        self._launchers: kernels.Launchers | None = None  # None: they must be built anew
        self._lockstep: actions.Lockstep | None = None  # is built with them
        self._overlapping: set[int] = set()
        self._unlaunched: dict[int, tuple[str, ...]] = {}  # the keys of the watched rows that no launcher has
        self._sparse = sparse.SparseGrads(self._backend)
        self._batches = tensors.Batches()
        self._on_cuda = False

    def arrange(self, group_sizes: Sequence[int], peers: Peers | None = None) -> None:
        """Take the number of parameters in each group. A row stays if its index is still in the same group."""
        groups = [group for group, size in enumerate(group_sizes) for _ in range(size)]
        renewed = bool(peers or self._peers)  # the buckets may be others now
        self._forget([i for i in self._rows if renewed or i >= len(groups) or groups[i] != self._groups[i]])
        self._forget([index for index in self._sparse.modes if index in self._rows])
        self._groups, self._peers, self._sparse = groups, peers, sparse.SparseGrads(self._backend)
        if renewed or self._lockstep:  # its meetings are laid out over all parameters
            self._launchers = None
        if self._watch:
            self._watch.resize(len(groups))

    def configure(self, settings: Sequence[Settings], kernel_keys: list[Hashable]) -> None:
        """Take the groups' settings. Their rows stay unless what the caller counts as their structure has changed."""
        differentiable = any(group.differentiable for group in settings)
        if differentiable and self._replicas:
            raise ValueError("differentiable=True cannot follow a gradient across the ranks of replica_group")
        if differentiable != self._differentiable:  # one group's applies to all
            self._forget(list(self._rows))
        if kernel_keys != self._kernel_keys:
            pairs = itertools.zip_longest(kernel_keys, self._kernel_keys)
            renewed = {group for group, (new, old) in enumerate(pairs) if new != old}
            self._forget([index for index in self._rows if self._groups[index] in renewed])
            self._starts = list(itertools.accumulate((len(group.hyperparameters) for group in settings), initial=0))
            self._kernel_keys, self._launchers = kernel_keys, None
        self.settings = settings
        self.clipping = settings[0].clipping if settings else Clipping()
        self._differentiable, self.is_averaged = differentiable, any(group.table.averaged for group in settings)
        self.renew_hyperparameters()

    def renew_hyperparameters(self) -> None:
        """Read the settings' numbers again."""
        self._hyperparameters = [*itertools.chain.from_iterable([group.hyperparameters for group in self.settings])]
        if self._launchers is not None:
            self._launchers.set_hyperparameters(self._hyperparameters)

    def step(self, inputs: Inputs, loss_scale: Value = 1.0, found_inf: Value = 0.0) -> None:
        """Step every parameter that has a gradient. After an exception, the caller must `reset` the plan."""
        # Those that were sparse last time most likely are again, which spares a scan.
        tables = self._replace_sparse(self._sparse.modes, inputs) if self._sparse.modes else {}
        if (changed := self._changed(inputs)) and (new := [i for i in changed if inputs.grads[i].is_sparse]):
            tables |= self._replace_sparse(new, inputs)
            changed = self._changed(inputs)
        unwatched = self._patch(changed, inputs) if changed else {}
        if (self._watch and self._watch.has_moved()) or self._launchers is None:
            self._launchers = self._link(inputs)
            self._lockstep = self._find_lockstep(self._launchers, inputs)
        launchers, clipping = self._launchers, self.clipping
        apart = self._apart(unwatched, inputs) if unwatched or self._unlaunched else {}
        if self._on_cuda and torch.cuda.is_current_stream_capturing():
            self._check_capture(inputs)
        if self._sparse.modes:
            self._hand_out(tables, launchers, apart, inputs)

        torch.clear_autocast_cache()  # its casts of the weights would outlive the step
        torch.autograd.graph.increment_version(inputs.accepted_params)
        if self._watch:
            launchers.set_grads(self._watch.grad_addresses)
        if clipping.needs_norm:
            launchers.measure(clipping.by_tensor)
        self._last = clipping, launchers, None if launchers.count else GradSummary(), {}
        if launchers.count == 1 and not (
            apart or self._peers or clipping.loss_scaled or self._lockstep or (tables and self.is_averaged)
        ):
            launchers.run()
            return
        with torch.set_grad_enabled(self._differentiable):
            stats, norms = share_norms(clipping, launchers, apart, self._peers, GradSummary(0.0, loss_scale, found_inf))
            self._last = clipping, launchers, None if launchers.count else stats, norms
            if averaged := [i for i in tables if self.settings[self._groups[i]].table.averaged]:
                self._sparse.catch_up({i: (tables[i], self._rows[i].route) for i in averaged}, inputs, self.skips())
            work = functools.partial(self._step_all, launchers, inputs, apart, stats, norms)
            if self._lockstep and self._lockstep.has_calls:
                recovery.run(work, inputs, has_peers=bool(self._peers or self._replicas))
            else:
                work(())

    def _changed(self, inputs: Inputs) -> list[int]:
        if self._watch:
            return self._watch.changed(inputs)
        return [index for index, grad in enumerate(inputs.grads) if grad is not None]

    def _replace_sparse(self, indices: Iterable[int], inputs: Inputs) -> dict[int, sparse.Taken]:
        """Give those of these gradients that are sparse their stand-ins. Returns those that are stepped by rows."""
        if (
            self._on_cuda
            and torch.cuda.is_current_stream_capturing()
            and any(grad is not None and grad.is_sparse for grad in inputs.grads)
        ):
            raise RuntimeError("a CUDA graph cannot replay the step of a sparse gradient: use a dense one")
        tables, switched = self._sparse.replace(
            {i: self.settings[self._groups[i]] for i in indices}, inputs, self._differentiable
        )
        if switched:
            self._forget([index for index in switched if index in self._rows])
        return tables

    def _hand_out(
        self, tables: dict[int, sparse.Taken], launchers: kernels.Launchers, apart: dict[int, Operands], inputs: Inputs
    ) -> None:
        """Give each table's real gradient to whatever steps it."""
        launchers.set_lookups({index: taken.lookups for index, taken in tables.items()})
        for index, taken in tables.items():
            if index in apart:
                with torch.set_grad_enabled(self._differentiable):
                    apart[index] = apart[index]._replace(grad=sparse_rows.summed(*taken))
            self._sparse.start(index, self.settings[self._groups[index]], inputs)

    def _step_all(
        self,
        launchers: kernels.Launchers,
        inputs: Inputs,
        apart: dict[int, Operands],
        stats: GradSummary,
        norms: dict[int, torch.Tensor],
        done: Collection[int],
    ) -> None:
        """First the rows that the launchers do not take straight through. Those that are `done` are left out."""
        for index in done:
            inputs.grads[index] = None
            apart.pop(index, None)
        if done and self._watch:
            launchers.set_grads(self._watch.grad_addresses * [grad is not None for grad in inputs.grads])
        stopping = {}
        for index, operands in apart.items():
            if (program := self._rows[index].program).must_stop(operands.shard is not None):
                stopping[index] = operands, program
        if self._lockstep:
            found = self.statistics(with_rows=False) if self.clipping.may_skip else None
            self._lockstep.step(inputs, stopping, self.settings, stats, norms, found.skips_all() if found else None)
        # A CUDA graph would outlive the memory of a pack.
        if apart and not (self._on_cuda and torch.cuda.is_current_stream_capturing()):
            rows = {index: (operands, self._rows[index].program) for index, operands in apart.items()}
            stepped = self._batches.step(rows, self.settings, stats, norms)
            apart = {index: operands for index, operands in apart.items() if index not in stepped}
        for index, operands in apart.items():
            own = stats._replace(norm=norms[index]) if self.clipping.by_tensor else stats
            if operands.grad.is_sparse:
                route = self.route(index)
                assert route is not None
                gather.step_(self.settings[operands.group], operands, own, route.backend)
            elif index not in stopping:
                eager.step_(self.settings[operands.group], operands, own)
        launchers.run()

    def route(self, index: int) -> Route | None:
        """How a parameter was served when it last had a gradient."""
        row = self._rows.get(index)
        return _SHARES_MEMORY if index in self._overlapping else row.route if row else None

    def statistics(self, with_rows: bool = True) -> GradStatistics | None:
        """Those of the last step. `with_rows`: with a copy of what the launchers measured for each row."""
        if self._last is None:
            return None
        clipping, launchers, stats, norms = self._last
        devices = (value.device for value in stats or () if isinstance(value, torch.Tensor))
        stats = stats.on(next(devices, torch.device("cpu"))) if stats else launchers.stats()
        return GradStatistics(clipping, stats, launchers.measured() if with_rows and clipping.needs_norm else [], norms)

    def skips(self) -> GradStatistics | None:
        """The findings that tell what the last step skipped. None where it cannot have."""
        return self.statistics(with_rows=self.clipping.by_tensor) if self.clipping.may_skip else None

    def _forget(self, indices: list[int]) -> None:
        for index in indices:
            del self._rows[index]
        if indices:
            self._launchers = None
            if self._watch:
                self._watch.forget(indices)

    def _patch(self, indices: list[int], inputs: Inputs) -> dict[int, Operands]:
        """Check these rows, and only then keep anything. Returns those that cannot be watched."""
        modes = self._sparse.modes
        with torch.set_grad_enabled(self._differentiable):
            rows, records = self._from_precedents([i for i in indices if i not in modes], inputs)
            checked = {index: inputs.checked(index) for index in indices if index not in rows}
            rows |= {index: self._row(operands, modes.get(index)) for index, operands in checked.items()}
            if records:
                inputs.start(records)
        watched = {index: operands for index, operands in checked.items() if rows[index].keys}
        unwatched = {index: operands for index, operands in checked.items() if index not in watched}
        self._on_cuda |= any(inputs.params[index].is_cuda for index in indices)
        if watched or records or not rows.keys() <= self._rows.keys() or inputs.without_state(indices):
            probe.refuse_capture(self._on_cuda)
        for index, operands in checked.items():
            routing.warn(operands.name, rows[index].route, self.warned)

        inputs.commit()
        for index in checked if self.is_averaged else ():
            if modes.get(index, SparseMode.DENSE) is SparseMode.DENSE and EMA_ROWS in inputs.state(
                index
            ):  # all rows will change
                average.catch_up(inputs.state(index), inputs.params[index].detach())
        if not rows.items() <= self._rows.items():
            self._rows |= rows
            self._launchers = None
        if watched:
            self._watching().learn(watched, inputs)
        if self._watch:
            for index, operands in unwatched.items():
                self._watch.note_unwatched(index, operands.param)
        if records:
            self._watching().expect_state(records, inputs)
            if surprises := [index for index in self._watching().changed(inputs) if index not in unwatched]:
                unwatched |= self._patch(surprises, inputs)
        return unwatched

    def _watching(self) -> compiled.Watch:
        if self._watch is None:
            self._watch = compiled.Watch(compiled.native_scan(), len(self._groups))
        return self._watch

    def _from_precedents(self, indices: list[int], inputs: Inputs) -> tuple[dict[int, _Row], dict[int, np.ndarray]]:
        """The rows that need no check of their own, and their records."""
        if (
            self._backend == "torch"
            or self._differentiable
            or self._peers
            or not (new := inputs.without_state(indices))
        ):
            return {}, {}

        def check(index: int) -> tuple[Operands, _Row | None]:
            row = self._row(operands := inputs.checked(index))
            # What a whole function returns may depend on the group's numbers, which a precedent does not know.
            return operands, None if row.route.backend == "torch" or row.program.calls else row

        kinds = {group: _kind(self._backend, self._kernel_keys[group]) for group in {self._groups[i] for i in new}}
        rows, records = _precedents.guess({index: kinds[self._groups[index]] for index in new}, inputs, check)
        confirmed = self._watching().confirm(records, inputs) if records else []
        moved = {index: rows[index].moved_to(self._groups[index], inputs.seed(index)) for index in confirmed}
        return moved, {index: records[index] for index in confirmed}

    def _row(self, operands: Operands, mode: SparseMode | None = None) -> _Row:
        settings = self.settings[operands.group]
        routing.check_writable(operands)
        # Traced for the torch back end too, so that a faulty rule fails alike everywhere, and before any write.
        program = settings.program(operands)
        if self._differentiable:
            route = routing.DIFFERENTIABLE
        else:
            table = settings.table_at(operands.whole_shape())
            route = routing.route(operands, self._backend, table, program.is_elementwise)
        if mode is not None:
            route, program = sparse.served(mode, route, settings, operands)
        is_fused = route.backend != "torch" and route.mode is not SparseMode.GATHERED
        keys = (
            tuple(operands.state) if is_fused or (not self._differentiable and compiled.can_watch(operands)) else None
        )
        launched = with_early_stores(program) if route.backend == "llvm" and not self._peers else program
        return _Row(route, program, scratch.Row.of(operands, route.backend, launched) if is_fused else None, keys)

    def _find_lockstep(self, launchers: kernels.Launchers, inputs: Inputs) -> actions.Lockstep | None:
        if peers := self._peers:
            programs = actions.outlines(peers, self._groups, self.settings)
            is_needed = not programs or not all(each.is_elementwise for each in programs.values())
        else:
            programs = {i: row.program for i, row in self._rows.items() if not row.program.is_elementwise}
            is_needed = any(each.must_stop(is_sharded=False) for each in set(programs.values()))
        if not is_needed:
            return None
        device = peers.device if peers else inputs.params[min(programs)].device
        return actions.Lockstep(
            launchers, dict(sorted(programs.items())), self._groups, self.settings, peers, self._replicas, device
        )

    def _link(self, inputs: Inputs) -> kernels.Launchers:
        """Launchers for the rows at the addresses where they are now."""
        if not self._watch:
            return _NO_LAUNCHERS
        probe.refuse_capture(self._on_cuda)
        on_torch = {index for index, row in self._rows.items() if row.route.backend == "torch"}
        if overlapping := self._watch.overlapping(inputs, on_torch):  # they go in turn, as in torch
            routing.warn(inputs.name(min(overlapping)), _SHARES_MEMORY, self.warned)
        self._overlapping = overlapping
        launched = {i: row.launch for i, row in sorted(self._rows.items()) if row.launch and i not in self._overlapping}
        self._unlaunched = {i: row.keys for i, row in self._rows.items() if row.keys and i not in launched}
        looked_up = {index for index in self._sparse.modes if self._sparse.modes[index] is SparseMode.ROWS}
        has_replicas = self._replicas is not None
        launchers = kernels.Launchers(launched.items(), self._watch.addresses, self._starts, has_replicas, looked_up)
        launchers.set_hyperparameters(self._hyperparameters)
        return launchers

    def _apart(self, unwatched: dict[int, Operands], inputs: Inputs) -> dict[int, Operands]:
        """The rows of the torch back end that have a gradient: in order, since they may share memory."""
        params, active = dict(unwatched), [index for index in self._unlaunched if inputs.grads[index] is not None]
        if self._peers:  # only the caller knows the shards and buckets
            with torch.no_grad():
                params |= {index: inputs.checked(index) for index in active}
            inputs.commit()
        else:
            for index, state_index in zip(active, inputs.state_indices(active), strict=True):
                state = {key: inputs.states[state_index][key] for key in self._unlaunched[index]}
                tensors = inputs.params[index], inputs.grads[index], state
                params[index] = Operands("", *tensors, self._groups[index], inputs.seed(index))
        return dict(sorted(params.items()))

    def _check_capture(self, inputs: Inputs) -> None:
        if any(grad is not None and grad.is_cpu for grad in inputs.grads):
            raise RuntimeError("a CUDA graph cannot replay the step of parameters on the CPU: move them to the GPU")
