"""The table of addresses that a multi-tensor kernel walks, and what the engine asks of a kernel back end."""

import abc
import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.graph import Program

# The words of a row. NUMBERS is where its group's numbers start.
# The address of the program's column c, from 1 on, is word ADDRESSES + c - 1. Column 0 is the gradient.
SIZE, FIRST_CHUNK, NUMBERS, SEED, ADDRESSES = range(5)
EMPTY = 64
"""Stands for the address of a gradient without elements, because 0 means that there is none."""


class Batch(NamedTuple):
    """The rows that one program serves."""

    program: Program
    rows: np.ndarray  # of int64 words

    @staticmethod
    def of(program: Program, heads: Sequence[tuple[int, ...]], addresses: np.ndarray) -> "Batch":
        """From each row's words before the addresses, and its addresses, of which there may be too many."""
        return Batch(program, np.concatenate((heads, addresses[:, : len(program.columns) - 1]), axis=1, dtype=np.int64))


def address_of(array: np.ndarray) -> int:
    """Of a contiguous array. `array.ctypes.data` takes several times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0


def row_words(program: Program) -> int:
    return ADDRESSES + len(program.columns) - 1


def chunked(rows: np.ndarray, chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """A copy of `rows` with each one's first chunk, and for each chunk the int32 index of its row."""
    rows = rows.copy()
    chunks = np.maximum(rows[:, SIZE] + (chunk - 1), chunk) // chunk  # an empty tensor needs one, to store its scalars
    rows[:, FIRST_CHUNK] = chunks.cumsum() - chunks
    return rows, np.arange(len(rows), dtype=np.int32).repeat(chunks)


class Launcher(abc.ABC):
    """Runs batches on one device.

    What changes between steps is in `head`: the groups' numbers as float64, then the address of each row's gradient.
    A row whose gradient has the address 0 is left out, and none of its memory is touched.
    `shared` holds the values that every row may read.
    """

    def __init__(self, batches: Sequence[Batch], numbers: int, shared: torch.Tensor) -> None:
        self.shared = shared
        self.head = np.zeros(numbers + sum(len(batch.rows) for batch in batches), dtype=np.int64)
        self.grads = self.head[numbers:]  # the caller writes these before each step
        self._pack_numbers = struct.Struct(f"{numbers}d").pack_into

    def set_numbers(self, numbers: Sequence[float | torch.Tensor]) -> None:
        self._pack_numbers(self.head.data, 0, *numbers)

    @abc.abstractmethod
    def measure(self) -> None:
        """Write the L2 norm of all the gradients to `shared[0]`."""

    @abc.abstractmethod
    def run(self) -> None:
        """Run each batch's program."""
