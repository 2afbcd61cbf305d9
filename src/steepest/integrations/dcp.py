"""`torch.distributed.checkpoint`: the state that its default planner cannot load."""

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from steepest.checkpoint.averages import CARRIED
from steepest.formats.entries import EMA_ROWS, EMA_SHARE, EMA_TIME, STEP, TRAINING_WEIGHTS
from steepest.internals import sharding

__all__ = ["LoadPlanner"]


class LoadPlanner(DefaultLoadPlanner):
    """torch's default planner, with its arguments, which loads more of our checkpoints.

    It takes codes that were saved under another sharding, groups with other keys than the optimizer's, and the
    training weights beside an average. Those go into new tensors, so `set_state_dict` must follow.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        found = metadata.state_dict_metadata if metadata else {}
        for key in self.state_dict.keys() - found.keys():
            owner, _, name = key.rpartition(".")
            if name in (EMA_ROWS, EMA_SHARE, EMA_TIME) or (self._is_group(owner) and f"{owner}.params" in found):
                self._remove(key)
        for key, saved in found.items():
            owner, _, name = key.rpartition(".")
            if key not in self.state_dict and self._is_group(owner) and not isinstance(saved, TensorStorageMetadata):
                self._add(key, None, beside="params")
            elif not isinstance(saved, TensorStorageMetadata):
                continue
            elif key in self.state_dict:
                self._fit(key, saved)
            elif name in (TRAINING_WEIGHTS, EMA_SHARE) and f"{owner}.{STEP}" in self.state_dict:
                self._add_entry(owner, name, saved)

    def _is_group(self, key: str) -> bool:
        return key.split(".")[-2:-1] == ["param_groups"] and f"{key}.params" in self.mappings

    def _fit(self, key: str, saved: TensorStorageMetadata) -> None:
        """Scales and samples have a shape for each sharding. The optimizer refuses any other entry that differs."""
        is_state = f"{key.rpartition('.')[0]}.{STEP}" in self.state_dict
        if is_state and saved.size != getattr(own := self.state_dict[key], "shape", saved.size):
            self._replace(key, torch.empty(saved.size, dtype=own.dtype, device="cpu"))
            if key.endswith("_scales") and (codes := key.removesuffix("_scales") + "_codes") in self.state_dict:
                self._replace(codes, torch.empty_like(self.state_dict[codes]))

    def _add_entry(self, owner: str, name: str, saved: TensorStorageMetadata) -> None:
        entries = [value for key, value in self.state_dict.items() if key.rpartition(".")[0] == owner]
        alike = (each for each in entries if getattr(each, "shape", None) == saved.size)  # sharded as the weights are
        like = next(alike, torch.empty(saved.size))
        self._add(f"{owner}.{name}", tensor := torch.empty_like(like, dtype=saved.properties.dtype), beside=STEP)
        self.state_dict[f"{owner}.{STEP}"].__dict__.setdefault(CARRIED, {})[name] = tensor

    def _add(self, key: str, value: object, beside: str) -> None:
        owner, _, name = key.rpartition(".")
        *path, last = self.mappings.get(f"{owner}.{beside}", (f"{owner}.{beside}",))
        self.mappings[key] = (*path, str(last).removesuffix(beside) + name)
        self._replace(key, value)

    def _remove(self, key: str) -> None:
        *path, last = self.mappings.get(key, (key,))
        nest: Any = self.original_state_dict
        for part in path:
            nest = nest[part]
        del nest[last], self.state_dict[key]

    def _replace(self, key: str, value: Any) -> None:
        self.state_dict[key] = value
        sharding.set_element(self.original_state_dict, self.mappings.get(key, (key,)), value)
