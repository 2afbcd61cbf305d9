"""`torch.distributed.checkpoint`: a planner that loads any checkpoint into our optimizers."""

import io
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from steepest.checkpoint.origin import FORMAT
from steepest.checkpoint.outline import Outline, fitted
from steepest.checkpoint.planned import GROUPS, STATE, Loaded
from steepest.internals import sharding

__all__ = ["LoadPlanner"]

Path = tuple[str | int, ...]
Nest = MutableMapping[str, Any]
_CPU = torch.device("cpu")


class LoadPlanner(DefaultLoadPlanner):
    """torch's default planner, with its arguments. Of our optimizers it reads what was saved, not what they have.

    So it takes checkpoints of torch's classes, and of other options, formats, groups and shardings. What does not fit
    the optimizer's own tensors goes into new ones, so `set_state_dict` or `load_state_dict` must follow.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self._optimizers: dict[Path, tuple[Nest, set[str]]] = {}  # each with the keys that are left over
        found, paths = (metadata.state_dict_metadata, metadata.planner_data or {}) if metadata else ({}, {})
        for root, nest in list(_optimizers(state_dict)) if self.flatten_state_dict else ():
            outline: dict[str, Any] = {}
            for key, path in paths.items():
                if _part_of(root, path) in (STATE, GROUPS):
                    sharding.set_element(outline, path[len(root) :], _outline(found[key]))
            if outline and (GROUPS in outline) != (GROUPS in nest):
                raise ValueError("flatten_optimizer_state_dict must be as it was when the checkpoint was saved")
            if outline:
                self._optimizers[root] = nest, (_fit_nested if GROUPS in nest else _fit_flat)(nest, outline)
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for key in [key for key in self.state_dict.keys() - found.keys() if self._optimizer_of(key)]:
            del self.state_dict[key]

    def _optimizer_of(self, key: str) -> tuple[Nest, set[str]] | None:
        """If that key is of an optimizer's groups."""
        path = self.mappings.get(key, ())
        return next((each for root, each in self._optimizers.items() if _part_of(root, path) == GROUPS), None)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        super().load_bytes(read_item, value)
        key = read_item.dest_index.fqn
        if key.endswith((FORMAT, ".params")) and (optimizer := self._optimizer_of(key)):
            loaded: Any = self.original_state_dict
            for part in self.mappings[key]:
                loaded = loaded[part]
            if key.endswith(FORMAT):
                sharding.set_element(self.original_state_dict, self.mappings[key], Loaded.of(loaded, *optimizer))
            else:  # torch takes a parameter that has not been stepped for a missing one
                for name in [name for name in loaded if isinstance(name, str)]:
                    optimizer[0][STATE].setdefault(name, {})


def _part_of(root: Path, path: Path) -> str:
    """The first word of the path after `root`, if it has that."""
    return str(path[len(root)]).partition(".")[0] if path[: len(root)] == root and path[len(root) :] else ""


def _outline(saved: object) -> Outline | None:
    return Outline(saved.size, saved.properties.dtype) if isinstance(saved, TensorStorageMetadata) else None


def _optimizers(tree: Any, root: Path = ()) -> Iterator[tuple[Path, Nest]]:
    """The state dicts of ours, wherever they lie."""
    if isinstance(tree, MutableMapping):
        is_nested = STATE in tree and any(FORMAT in group for group in tree.get(GROUPS, ()))
        if is_nested or any(str(key).startswith(f"{GROUPS}.") and key.endswith(FORMAT) for key in tree):
            yield root, tree
            return
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
        yield from _optimizers(child, (*root, key if isinstance(tree, list) else str(key)))


def _fit_nested(nest: Nest, outline: Mapping[str, Any]) -> set[str]:
    own = {str(key): state for key, state in nest[STATE].items()}
    nest[STATE].clear()
    for key, state in outline.get(STATE, {}).items():
        is_a_parameters = isinstance(state, dict)
        nest[STATE] |= {key: fitted(state, own.get(key, {}), _CPU)} if is_a_parameters else fitted({key: state}, {})
    nest[GROUPS][:] = [fitted(group, {}, _CPU) | {FORMAT: Loaded.of(0, nest, ())} for group in outline[GROUPS]]
    return set()


def _fit_flat(nest: Nest, outline: Mapping[str, Any]) -> set[str]:
    own, saved = _by_owner(nest), _by_owner(outline)
    left_over = {key for key in nest if key.startswith(f"{GROUPS}.") and key not in outline}
    nest.update({key: Loaded.of(0, nest, left_over) for key in left_over if key.endswith(FORMAT)})
    for owner in filter(lambda owner: owner.startswith(f"{STATE}."), own):
        for key in own[owner]:
            del nest[key]
    for owner in [owner for owner in saved if f"{GROUPS}.{owner.partition('.')[2]}" in own]:  # a stage has only some
        nest.update(fitted(saved[owner], own.get(owner, {}), _CPU))
    return left_over


def _by_owner(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        found.setdefault(key.rpartition(".")[0], {})[key] = value
    return found
