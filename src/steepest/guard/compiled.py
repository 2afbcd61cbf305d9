"""Notices, in as little time as possible, any change to a tensor that would make its row of a plan wrong.

A watch remembers what each tensor was like, and not which object it was. So it keeps nothing alive, and another
tensor of the same type, dtype, device, shape and strides only changes an address.
"""

import array
import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from steepest.backends.table import EMPTY, address_of
from steepest.binding.inputs import Inputs, Tensors
from steepest.binding.operands import Operands
from steepest.guard.records import RecordField, ScanField, Status, TensorField
from steepest.tensors import layout

_LEARNING, _CHANGED_COUNT, _MOVED = int(ScanField.LEARNING), int(ScanField.CHANGED_COUNT), int(ScanField.MOVED)
_WATCHED, _STATE_INDEX = int(Status.WATCHED), int(RecordField.STATE_INDEX)  # NumPy is slow to take an enum
_USUAL_TENSORS, _USUAL_NDIM = 5, 2  # the records grow if a row has more
_keys: dict[int, str] = {}  # of all states, by their ids, which the records hold


class Watch:
    """The records of a plan's rows. `native` is the compiled scan; without it, the same is done in Python."""

    def __init__(self, native: Callable[..., None] | None, rows: int) -> None:
        self._native = native
        self._job = array.array("q", bytes(8 * len(ScanField)))
        self._job_address = self._job.buffer_info()[0]
        self._descriptions: dict[object, int] = {}  # in Python, the number that stands for each in a record
        self._set_rows(np.zeros((rows, len(RecordField)), np.int64))
        self._set_tensors(np.zeros((rows, _USUAL_TENSORS, TensorField.DIMS + 2 * _USUAL_NDIM), np.int64))

    def _set_rows(self, rows: np.ndarray) -> None:
        self._rows, self.grad_addresses, self._changed = (
            rows,
            np.zeros(len(rows), np.int64),
            np.zeros(len(rows), np.int64),
        )
        for word, words in (
            (ScanField.RECORDS, rows),
            (ScanField.GRADS, self.grad_addresses),
            (ScanField.CHANGED, self._changed),
        ):
            self._job[word] = address_of(words)

    def _set_tensors(self, tensors: np.ndarray) -> None:
        self._tensors = tensors
        self._job[ScanField.TENSORS] = address_of(tensors)
        _, self._job[ScanField.TENSORS_IN_RECORD], self._job[ScanField.TENSOR_LENGTH] = tensors.shape

    def resize(self, rows: int) -> None:
        if rows != len(self._rows):
            self._set_rows(_resized(self._rows, (rows, len(RecordField))))
            self._set_tensors(_resized(self._tensors, (rows, *self._tensors.shape[1:])))

    def _reserve(self, tensors: int, words: int) -> None:
        rows, old_tensors, old_words = self._tensors.shape
        if tensors > old_tensors or words > old_words:
            self._set_tensors(_resized(self._tensors, (rows, max(tensors, old_tensors), max(words, old_words))))

    @property
    def addresses(self) -> np.ndarray:
        """For each row, where its parameter and then its state were last seen; or 0."""
        return self._tensors[:, 1:, TensorField.ADDRESS]

    @property
    def extents(self) -> np.ndarray:
        return self._tensors[:, 1:, TensorField.EXTENT]

    def overlapping(self, inputs: Inputs, on_torch: set[int]) -> set[int]:
        """The rows that share memory, and that two threads must never step at once; but for those `on_torch`."""
        if not layout.overlaps(self.addresses, self.extents):
            return set()
        # A row without a gradient may have left its memory to another. It then counts as moved when it returns.
        self.addresses[[grad is None for grad in inputs.grads]] = 0
        addresses = self.addresses.copy()
        addresses[list(on_torch), 1:] = 0  # views with gaps may lie between each other's elements
        rows: set[int] = set()
        for first, second in layout.overlaps(addresses, self.extents):
            if first == second:
                raise ValueError(f"{inputs.name(first)} and its slots must each have their own memory: clone them")
            rows |= {first, second} - on_torch
        return rows

    def has_moved(self) -> bool:
        """Whether any of `addresses` has changed since this was last asked."""
        if not self._job[_MOVED]:
            return False
        self._job[_MOVED] = 0
        return True

    def changed(self, inputs: Tensors) -> list[int]:
        """The rows that have a gradient and are not as recorded. The others get their addresses as they are now."""
        if self._native is None:
            return self._scan(inputs, Status.WATCHED)
        self._native(self._job_address, *inputs.lists())
        count = self._job[_CHANGED_COUNT]
        return self._changed[:count].tolist() if count else []

    def forget(self, rows: Sequence[int]) -> None:
        self._rows[rows], self._tensors[rows] = 0, 0

    def note_unwatched(self, row: int, param: torch.Tensor) -> None:
        """For a row that is checked anew on every step. Its parameter may still overlap another."""
        span = (param.data_ptr(), layout.extent(param)) if layout.is_addressable(param) and param.numel() else (0, 0)
        if self._rows[row, RecordField.STATUS] or span != (self.addresses[row, 0], self.extents[row, 0]):
            self.forget([row])
            self.addresses[row, 0], self.extents[row, 0] = span
            self._job[_MOVED] = 1

    def learn(self, checked: Mapping[int, Operands], inputs: Tensors) -> None:
        """Record these rows, whose tensors are plain, and give them their addresses. Their state is in `inputs`."""
        heads, tensors = [], []
        for (row, operands), index in zip(checked.items(), inputs.state_indices(checked), strict=True):
            param = inputs.params[row]
            state = inputs.states[index] = dict(inputs.states[index])  # a scan takes no other mapping
            tensors.append([(0, operands.grad), (0, param), *[(_id(key), state[key]) for key in operands.state]])
            heads.append((Status.NEW, index, 0, len(tensors[-1])))
        rows, width = list(checked), max(map(len, tensors))
        self._reserve(width, TensorField.DIMS + 2 * max([tensor.ndim for own in tensors for _, tensor in own]))
        names = [[(key, tensor.itemsize) for key, tensor in own] + [(0, 0)] * (width - len(own)) for own in tensors]
        self.forget(rows)
        self._rows[rows], self._tensors[rows, :width, : TensorField.ITEMSIZE + 1] = heads, names
        if self._native is None:
            self._scan(inputs, Status.NEW)
        else:
            self._job[_LEARNING] = 1
            self._native(self._job_address, *inputs.lists())
            self._job[_LEARNING] = 0
        if not self.grad_addresses[rows].all():
            raise RuntimeError("a parameter or its state was changed during the step, which has written nothing")

    def confirm(self, records: Mapping[int, np.ndarray], inputs: Tensors) -> list[int]:
        """Give rows the records of other tensors. Returns those whose parameter and gradient match, state aside."""
        self._reserve(*map(max, zip(*{record.shape for record in records.values()}, strict=True)))
        grads: list[Any] = [None] * len(inputs.grads)
        rows = np.fromiter(records, np.intp, len(records))
        self._tensors[rows] = 0  # an earlier parameter may have had more tensors there
        for row, record in records.items():
            self._tensors[row, : len(record), : record.shape[1]], grads[row] = record, inputs.grads[row]
        self._rows[rows] = _WATCHED, 0, 0, 2
        self._rows[rows, _STATE_INDEX] = rows
        accepted = self.grad_addresses.copy()  # this scan sees no gradient in the other rows
        others = set(self.changed(Tensors(inputs.params, grads, inputs.params, [{}] * len(grads))))
        self.grad_addresses[:] = accepted
        if others:
            self.forget(list(others))
        return [row for row in records if row not in others]

    def expect_state(self, records: Mapping[int, np.ndarray], inputs: Tensors) -> None:
        """Let confirmed rows, whose state is now in `inputs`, be compared with the whole of their records."""
        pairs = zip(inputs.state_indices(records), map(len, records.values()), strict=True)
        self._rows[list(records)] = [(_WATCHED, index, count - 2, count) for index, count in pairs]

    def _scan(self, inputs: Tensors, status: Status) -> list[int]:
        if status is Status.WATCHED:
            self.grad_addresses[:] = 0
        active = [row for row, grad in enumerate(inputs.grads) if grad is not None]
        return [row for row in active if self._rows[row, RecordField.STATUS] != status or not self._accept(row, inputs)]

    def _accept(self, row: int, inputs: Tensors) -> bool:
        status, index, length, count = self._rows[row].tolist()
        param, records = inputs.params[row], self._tensors[row, :count]
        if index >= len(inputs.owners) or inputs.owners[index] is not param:
            return False
        if not isinstance(state := inputs.states[index], dict):
            return False
        entries: list[Any] = [state.get(_keys[key]) for key in records[2:, TensorField.KEY].tolist()]
        tensors = [inputs.grads[row], param, *entries]
        if not all(layout.is_plain(tensor) and layout.is_backed(tensor) for tensor in tensors):
            return False
        descriptions = [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors]
        hyperparameters = [self._descriptions.setdefault(each, len(self._descriptions)) for each in descriptions]
        if status == Status.NEW:
            self._rows[row] = Status.WATCHED, index, len(state), count
            records[:, TensorField.DISPATCH_KEYS], records[:, TensorField.EXTENT] = (
                hyperparameters,
                list(map(layout.extent, tensors)),
            )
        elif len(state) != length or hyperparameters != records[:, TensorField.DISPATCH_KEYS].tolist():
            return False
        addresses = [tensor.data_ptr() if tensor.numel() else EMPTY for tensor in tensors]
        self._job[_MOVED] |= addresses[1:] != records[1:, TensorField.ADDRESS].tolist()
        records[:, TensorField.ADDRESS], self.grad_addresses[row] = addresses, addresses[0]
        inputs.accepted_params.append(param)
        inputs.accepted_state += entries
        return True


def can_watch(operands: Operands) -> bool:
    return all(map(layout.is_addressable, (operands.param, operands.grad, *operands.state.values())))


def _id(key: str) -> int:
    key = sys.intern(str(key))
    _keys[id(key)] = key
    return id(key)


def _watching(operands: Operands, native: Callable[..., None]) -> Watch:
    watch, params = Watch(native, 1), [operands.param]
    watch.learn({0: operands}, Tensors(params, [operands.grad], params, [operands.state]))
    return watch


def record_of(operands: Operands) -> np.ndarray | None:
    """What any watch would remember of these plain tensors, but for their addresses. None without the compiled scan."""
    if (native := native_scan()) is None:
        return None
    record: np.ndarray = _watching(operands, native)._tensors[0, : 2 + len(operands.state)]
    record[:, TensorField.ADDRESS] = 0
    return record


def _resized(old: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    new, common = np.zeros(shape, old.dtype), tuple(map(slice, map(min, shape, old.shape)))
    new[common] = old[common]
    return new


@functools.cache
def native_scan() -> Callable[..., None] | None:
    """The compiled scan, once it has passed its trial with this torch; else None, and a warning."""
    try:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise LookupError("this Python has no global lock")
        from steepest.guard import scan  # LLVM is slow to load

        with _disable_current_modes(), torch.inference_mode(False):
            native = scan.compiled()
            _trial(native)
    except Exception as error:  # whatever another version of torch has made of its private parts
        warnings.warn(f"steepest checks tensors in Python, which slows steps over small ones: {error}", stacklevel=2)
        return None
    return native


def _trial(native: Callable[..., None]) -> None:
    """Raise unless the scan finds the right addresses, and notices each kind of change."""
    for shape in ((2, 2), (1, 1, 1, 1, 2, 2)):
        base = torch.empty(9, dtype=torch.float32, device="cpu")
        param, count = base[1:5].view(shape), base[8]
        operands = Operands("a sample", param, param, {"step": count})
        watch = _watching(operands, native)
        freed = param.clone()
        freed.untyped_storage().resize_(4)
        others = [param.int(), param.mT, param[..., :1], param.flatten(), param.to("meta"), torch._neg_view(param)]
        others += [freed, torch._lazy_clone(param.clone())]
        grads = [*others, base[3:7].view(shape)]
        noticed = [bool(watch.changed(Tensors([param], [grad], [param], [operands.state]))) for grad in grads]
        addresses = [watch.grad_addresses[0], *watch.addresses[0, :2]]
        if noticed != [True] * len(others) + [False] or addresses != [t.data_ptr() for t in (grads[-1], param, count)]:
            raise LookupError("the compiled check failed its trial with this version of torch")
