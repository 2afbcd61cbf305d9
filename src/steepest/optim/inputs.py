"""An optimizer's parameters, gradients and state, as one step hands them to the plan."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch

from steepest.binding.inputs import Inputs
from steepest.binding.operands import Operands
from steepest.compiler.tracing import Settings
from steepest.distributed import fsdp, sharded_state, shards
from steepest.distributed.ranks import Ranks
from steepest.formats.entries import EMA
from steepest.rules import Rule
from steepest.runtime import routing
from steepest.settings.options import Group
from steepest.state import shared_state
from steepest.state.maker import Completed, StateMaker
from steepest.tensors import layout

_grad = attrgetter("grad")


def name_of(group: Group, group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index} of group {group_index}"


def named_params(groups: Sequence[Group]) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Each parameter, after its name for messages and its group's index."""
    for group_index, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            yield name_of(group, group_index, index), group_index, param


def coupling_problem(rule: Rule) -> str:
    return (
        f"step_in_backward cannot honour {type(rule).__name__}: with ops.total or a shared slot, "
        "it needs every gradient before the first update"
    )


class Members:
    """Which parameters an optimizer has, in which groups, and which of them are sharded.

    Args:
        alone: The name and seed of a single parameter that is stepped apart from the rest of its optimizer.
    """

    def __init__(self, params: list[Any], sizes: list[int], norm_group: Any, alone: tuple[str, int] | None) -> None:
        self.params, self.sizes, self.alone = params, sizes, alone
        self.starts = list(itertools.accumulate(sizes, initial=0))
        self.sharded = shards.sharded_indices(params)
        self.ranks = Ranks.of(params, norm_group)


class StaleMembers(Exception):
    """A parameter has become a `DTensor` in place, or has stopped being one. Nothing has been stepped."""


class GroupInputs(Inputs):
    """Each gradient is read once, because another thread may replace it."""

    def __init__(
        self, members: Members, groups: Sequence[Group], states: dict[Any, Any], settings: Sequence[Settings]
    ) -> None:
        Inputs.__init__(self, members.params, [*map(_grad, members.params)], [*states], [*states.values()])
        self._members, self._groups, self._states, self._settings = members, groups, states, settings
        self._made: dict[int, tuple[int, Completed]] = {}  # by the parameter's id, after its index
        self.has_new_average = False
        if members.sharded:
            self._take_local_parts()

    @functools.cached_property
    def _maker(self) -> StateMaker:
        return StateMaker()

    def _take_local_parts(self) -> None:
        self.params = list(map(shards.local, self.params))
        for index in self._members.sharded:
            if (grad := self.grads[index]) is not None:
                param = self._members.params[index]
                if not shards.lie_alike(param, grad):
                    shards.check(self.name(index), param, grad)
                self.grads[index] = shards.local_grad(param, grad)
        self._read_states()
        # A DTensor has a version counter of its own, beside that of its shard.
        self.accepted_params += [self._members.params[i] for i in self._members.sharded if self.grads[i] is not None]

    def _read_states(self) -> None:
        if self._members.sharded:
            self.owners = self.params
            self.states = [
                sharded_state.shards_of(param, self._states.get(param, {})) for param in self._members.params
            ]
        else:
            self.owners, self.states = list(self._states), list(self._states.values())

    def _group(self, index: int) -> int:
        return bisect.bisect(self._members.starts, index) - 1

    def name(self, index: int) -> str:
        group, alone = self._group(index), self._members.alone
        return alone[0] if alone else name_of(self._groups[group], group, index - self._members.starts[group])

    def seed(self, index: int) -> int:
        return self._members.alone[1] if self._members.alone else index

    def state(self, index: int) -> dict[str, Any]:
        found: dict[str, Any] = self._states.get(self._members.params[index], {})
        return found

    def without_state(self, indices: list[int]) -> list[int]:
        params, states = self._members.params, self._states
        dense = [i for i in indices if type(params[i]) in layout.PLAIN_TYPES and params[i].layout is torch.strided]
        return [index for index in dense if not (states.get(params[index]) or fsdp.is_flattened(params[index]))]

    def start(self, indices: Iterable[int]) -> None:
        by_group = defaultdict(list)
        for index in indices:
            if id(self.params[index]) not in self._made:  # the first of its kind got its state when it was checked
                by_group[self._group(index)].append(index)
        for group, own in by_group.items():
            started = self._maker.start([self.params[index] for index in own], self._settings[group].pipeline)
            for index, made in zip(own, started, strict=True):
                self._made.setdefault(id(made.param), (index, made))

    def checked(self, index: int) -> Operands:
        name, group, ranks = self.name(index), self._group(index), self._members.ranks
        param, part, grad = self._members.params[index], self.params[index], self.grads[index]
        pipeline, is_sharded = self._settings[group].pipeline, shards.is_sharded(param)
        if is_sharded != (index in self._members.sharded):
            raise StaleMembers
        if ranks and torch.is_grad_enabled():
            raise ValueError("differentiable=True cannot follow a gradient through shards or across ranks")
        if is_sharded:
            shards.check_placements(name, param)
        else:
            shards.check(name, param, grad)
        routing.check(name, part, grad, pipeline)
        if fsdp.is_flattened(param):
            fsdp.check_shapes([param], pipeline)
            if pipeline.clipping.needs_norm or self._settings[group].outline(param.shape, param.device).is_coupled:
                fsdp.check_has_norm([param], ranks is not None)
        if id(param) not in self._made:  # a parameter may be listed twice
            self._made[id(param)] = index, self._maker.complete(name, param, self._states.get(param), pipeline)
        _, made = self._made[id(param)]
        bucket, shard = ranks.bucket(param) if ranks else 0, shards.Shard(param) if is_sharded else None
        own = {key: made.local[key] for key in made.local if key not in pipeline.table.shared}
        return Operands(name, part, grad, own, group, self.seed(index), bucket, shard)

    def shared(self, names: Sequence[str], settings: Settings, device: torch.device) -> dict[str, torch.Tensor]:
        if self._members.alone:
            raise ValueError(coupling_problem(settings.pipeline.rule))
        started = [own for own in self._states.values() if isinstance(own, dict) and own]
        if not started and self._members.params:  # a rank whose parameters have had no gradient follows the others
            started = [self._states[self._members.params[0]]]
        return shared_state.united(started, names, settings.pipeline, device)

    def commit(self) -> None:
        for _, (param, entries, _, obsolete) in sorted(self._made.values(), key=itemgetter(0)):  # in torch's order
            own = self._states[param]
            self.has_new_average |= EMA in entries and EMA not in own
            own.update(entries)
            for key in obsolete:
                own.pop(key, None)
        for index, _ in self._made.values():
            if (settings := self._settings[self._group(index)]).table.shared:
                self.shared(settings.table.shared, settings, self.params[index].device)
                break
        self._read_states()
