"""What is remembered of a parameter's tensors from step to step, and what a scan of them is asked to do."""

import enum


class ScanField(enum.IntEnum):
    """The words that a scan is given, and that it answers in."""

    LEARNING = 0  # 1: record the records marked NEW. 0: compare those that are KNOWN
    START = enum.auto()  # of the indices to look at
    STOP = enum.auto()
    RECORDS = enum.auto()  # the address of the `RecordField`s
    TENSORS = enum.auto()  # the address of the `TensorField`s: of a gradient, its parameter and then the state
    TENSORS_IN_RECORD = enum.auto()
    TENSOR_LENGTH = enum.auto()
    GRADS = enum.auto()  # where to write each record's gradient's address, or 0 if it has none or has changed
    CHANGED = enum.auto()  # where to list the records whose parameters have gradients and do not match
    CHANGED_COUNT = enum.auto()
    MOVED = enum.auto()  # set when a parameter or its state is found at another address
    MATCHES = enum.auto()  # scratch


class Status(enum.IntEnum):
    UNKNOWN = 0
    NEW = enum.auto()
    KNOWN = enum.auto()


class RecordField(enum.IntEnum):
    STATUS = 0
    STATE_INDEX = enum.auto()  # in the lists of owners and states
    STATE_LENGTH = enum.auto()  # of the state's dict, the user's own keys included
    TENSOR_COUNT = enum.auto()


class TensorField(enum.IntEnum):
    KEY = 0  # the id of its key in the state
    ITEMSIZE = enum.auto()
    ADDRESS = enum.auto()
    EXTENT = enum.auto()  # the bytes from its first element to the end of its last
    PYTHON_TYPE = enum.auto()
    DISPATCH_KEYS = enum.auto()
    DTYPE_AND_DEVICE = enum.auto()
    DELETER = enum.auto()  # another one means that the memory has become copy-on-write
    NDIM = enum.auto()
    DIMS = enum.auto()  # from here on, a size and a stride for each
