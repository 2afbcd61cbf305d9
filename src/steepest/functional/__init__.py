"""Updates as functions over nests of tensors or NumPy arrays."""

from steepest.functional._state import State
from steepest.functional._update import init, update, update_

__all__ = ["State", "init", "update", "update_"]
