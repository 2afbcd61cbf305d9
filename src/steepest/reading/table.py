"""A model's roles, as its user sees and overrides them."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from steepest.reading.parameters import KINDS, Role, read

_NAMES_SHOWN = 3


class Roles(Mapping[str, Role]):
    """The `Role` of each parameter, by its name. A tied one can be looked up by any of its names."""

    def __init__(self, model: nn.Module, overrides: Mapping[str, Mapping[str, Any]]) -> None:
        self._params = dict(model.named_parameters())
        self._aliases = dict(model.named_parameters(remove_duplicate=False))
        self._title = type(model).__name__
        self._roles, self._top, unsure, stacks, transposed = read(model)
        for pattern, changes in overrides.items():
            for name in self._matching(pattern):
                param = self._aliases[name]
                self._roles[param] = _overridden(
                    name, self._roles[param], changes, param in stacks, param in transposed
                )
                if "transposed" in changes:
                    (transposed.add if changes["transposed"] else transposed.discard)(param)
                if changes.keys() & {"role", "stacked", "split"}:
                    unsure.discard(param)
        self._transposed = {param for param in transposed if self._roles[param].role == "hidden"}
        self._has_levels = self._top > 1 or any("depth" in changes for changes in overrides.values())
        self._top = max([self._top, *(role.depth for role in self._roles.values())])
        self._unsure = [name for name, param in self._params.items() if param in unsure and param.requires_grad]

    def _matching(self, pattern: str) -> list[str]:
        if not (names := [name for name in self._aliases if fnmatchcase(name, pattern)]):
            nearest = difflib.get_close_matches(pattern, self._aliases, n=1, cutoff=0)
            hint = f". A pattern covers a whole name, such as {nearest[0]!r}, and * is any text" if nearest else ""
            raise ValueError(f"the override {pattern!r} matches no parameter of {self._title}{hint}")
        return names

    def __getitem__(self, name: str) -> Role:
        return self._roles[self._aliases[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        rows = [("name", "shape", "role", "depth", "decay")]
        for name, (shape, role, depth, decay, stacked, split) in self.items():
            notes = (
                ", stacked" * stacked
                + f", split {split}" * (split > 1)
                + ", transposed" * (self._params[name] in self._transposed)
            )
            notes += ", unsure" * (name in self._unsure)
            rows.append((name, str(shape), role + notes, str(depth), "yes" if decay else "no"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def groups(self, lr: float, weight_decay: float, layer_decay: float = 1.0) -> list[dict[str, Any]]:
        """Groups of named parameters for any optimizer, the highest learning rate first. Frozen ones are left out.

        Whatever follows the blocks gets `lr`, and each level below it multiplies that by `layer_decay`.
        """
        if not 0 < layer_decay <= 1:
            raise ValueError(f"layer_decay must be above 0 and at most 1, got {layer_decay!r}")
        if not (lr >= 0 and weight_decay >= 0):
            raise ValueError(f"lr and weight_decay must be 0 or more, got {lr!r} and {weight_decay!r}")
        if layer_decay < 1 and not self._has_levels:
            raise ValueError(
                f"layer_decay={layer_decay} needs repeated blocks, and {self._title} has none: "
                "keep them in an nn.ModuleList, or pass layer_decay=1.0"
            )
        members = defaultdict(list)
        for name, param in self._params.items():
            if param.requires_grad:
                role = self[name]
                members[layer_decay ** (self._top - role.depth), weight_decay if role.decay else 0.0].append(
                    (name, param)
                )
        return [
            {"params": members[factor, decay], "lr": lr * factor, "weight_decay": decay}
            for factor, decay in sorted(members, reverse=True)
        ]


def roles(model: nn.Module, overrides: Mapping[str, Mapping[str, Any]] | None = None) -> Roles:
    """Read a model: which parameters are embeddings, hidden matrices or output heads, how deep, and which to decay.

    It goes by the model's structure and by what the model declares, and warns where it is unsure. Print the result.

    Args:
        model: It is not run, and may be on the meta device.
        overrides: From a pattern of names, in which `*` is any text, to other values of `role`, `depth`, `decay`,
            `stacked`, `split` or `transposed`. Later ones go over earlier ones.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"roles reads a torch.nn.Module, got {type(model).__name__}")
    table = Roles(model, overrides or {})
    if unsure := table._unsure:
        guesses = listed([f"{name} (taken as {table[name].role})" for name in unsure])
        example = {unsure[0]: {"role": "head" if table[unsure[0]].role == "hidden" else "hidden"}}
        warnings.warn(
            f"The structure of {table._title} leaves the role of {guesses} unsure. To settle it, pass "
            f"steepest.roles(model, overrides={example}), with 'embedding', 'hidden', 'head' or 'other'; "
            "a stack of matrices also takes 'stacked': True",
            stacklevel=2,
        )
    return table


def _overridden(name: str, role: Role, changes: Mapping[str, Any], is_stack: bool, is_transposed: bool) -> Role:
    tests = {
        "role": (KINDS.__contains__, f"one of {KINDS}"),
        "depth": (lambda depth: type(depth) is int and depth >= 0, "a whole number, 0 or more"),
        "decay": (lambda decay: isinstance(decay, bool), "True or False"),
        "stacked": (lambda stacked: isinstance(stacked, bool), "True or False"),
        "transposed": (lambda transposed: isinstance(transposed, bool), "True or False"),
        "split": (lambda split: type(split) is int and split >= 1, "a whole number, 1 or more"),
    }
    if not isinstance(changes, Mapping) or not changes.keys() <= tests.keys():
        raise ValueError(f"the override for {name} must be a dict with keys among {list(tests)}, got {changes!r}")
    for key, value in changes.items():
        if not tests[key][0](value):
            raise ValueError(f"the {key} of {name} must be {tests[key][1]}, got {value!r}")
    of_role = {key: value for key, value in changes.items() if key != "transposed"}
    new = (role if role.role == "hidden" else role._replace(stacked=is_stack))._replace(**of_role)
    if new.role != "hidden":
        if changes.get("stacked") or changes.get("transposed") or changes.get("split", 1) > 1:
            raise ValueError(
                f"{name} has the role {new.role!r}: only a hidden matrix can be stacked or split, or transposed"
            )
        return new._replace(stacked=False, split=1)
    if len(new.shape) == 1:
        raise ValueError(f"{name} has the shape {new.shape}, so it cannot be a hidden matrix")
    outputs = -1 if changes.get("transposed", is_transposed) else -2 if new.stacked else 0
    if new.shape and (rows := new.shape[outputs]) % new.split:
        raise ValueError(f"split={new.split} does not divide the {rows} rows of {name}")
    return new


def listed(names: list[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
