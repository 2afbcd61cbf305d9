"""The table of addresses that a multi-tensor kernel walks, and what the engine asks of a kernel back end."""

import abc
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.graph import Program

# The words of a row. The address of the program's column c, from 1 on, is word ADDRESSES + c - 1.
SIZE, FIRST_CHUNK, NUMBERS, PLACE, ADDRESSES = range(5)


class Row(NamedTuple):
    size: int
    numbers: int = 0  # where its group's numbers start
    place: int = 0
    addresses: Sequence[int] = ()  # of every column but the first


class Batch(NamedTuple):
    """The rows that one program serves."""

    program: Program
    rows: list[Row]


def row_words(program: Program) -> int:
    return ADDRESSES + len(program.columns) - 1


def tabulate(rows: Sequence[Row], chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows as int64 words, and for each chunk the int32 index of its row."""
    words = np.array([(row.size, 0, row.numbers, row.place, *row.addresses) for row in rows], dtype=np.int64)
    chunks = np.maximum(1, -(-words[:, SIZE] // chunk))  # an empty tensor needs one, to store its scalars
    words[:, FIRST_CHUNK] = np.cumsum(chunks) - chunks
    return words, np.repeat(np.arange(len(rows), dtype=np.int32), chunks)


class Launcher(abc.ABC):
    """Runs batches on one device.

    What changes between steps is in `head`: the groups' numbers as float64, then the address of each row's
    first column. `shared` holds the values that every row may read.
    """

    def __init__(self, batches: Sequence[Batch], numbers: int, shared: torch.Tensor) -> None:
        rows = sum(len(batch.rows) for batch in batches)
        self.shared = shared
        self.head = np.zeros(numbers + rows, dtype=np.int64)
        self.stale = True  # whether `head` has changed since a device last got a copy
        self._numbers = numbers
        self._pack_numbers = struct.Struct(f"{numbers}d").pack_into
        self._pack_addresses = struct.Struct(f"{rows}q").pack_into

    def set_addresses(self, addresses: Sequence[int]) -> None:
        self._pack_addresses(self.head.data, 8 * self._numbers, *addresses)
        self.stale = True

    def set_numbers(self, numbers: Sequence[float | torch.Tensor]) -> None:
        self._pack_numbers(self.head.data, 0, *numbers)
        self.stale = True

    @abc.abstractmethod
    def measure(self) -> None:
        """Write the L2 norm of all rows' first columns to `shared[0]`."""

    @abc.abstractmethod
    def run(self) -> None:
        """Run each batch's program."""
