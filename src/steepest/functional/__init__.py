"""Updates as functions over pytrees of tensors or NumPy arrays."""

from steepest.functional.state import State
from steepest.functional.updates import init, update, update_

__all__ = ["State", "init", "update", "update_"]
