"""A sparse gradient as a kernel takes it, and what a plan asks of a back end for one table.

The kernels run the same body as for a dense gradient, on the rows that were looked up. The first lookup of a row adds
up all of that row's in order, in the pass's dtype. So no two threads write one element.

A pass with blocks runs on every block that such a row reaches into. The block's other elements get the gradient
-0.0, which no sum is.
"""

import abc
from typing import NamedTuple

import torch

from steepest.backends import table


class SparseRows(NamedTuple):
    """Contiguous tensors. The table counts as rows of `values.shape[1]` real numbers."""

    keys: torch.Tensor  # each lookup's row, ascending. Off the CPU, the number of rows stands for one that is outside
    order: torch.Tensor  # where each one's values are. Among equal keys it ascends
    values: torch.Tensor

    def words(self) -> tuple[int, ...]:
        """The three addresses, the number of lookups and the width."""
        return self.keys.data_ptr(), self.order.data_ptr(), self.values.data_ptr(), *self.values.shape


NO_WORDS = (0, 0, 0, 0, 1)
TABLE = 1  # among a pass's buffers


class Launcher(table.Launcher):
    """Has one row-major table, with an elementwise pass. Its gradient's address is that of a placeholder.

    The values have the table's dtype. Where the pass asks for samples of the gradient, it gets the table's.
    """

    @abc.abstractmethod
    def take(self, words: tuple[int, ...]) -> None:
        """Those of this step's lookups, which the caller keeps alive; or `NO_WORDS`."""
