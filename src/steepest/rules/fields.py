"""Takes hyperparameters apart: numbers are inputs of a kernel, and the rest, the kernel key, selects one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from steepest.rules.base import OPTIONAL, Rule
from steepest.trace.graph import Value

T = TypeVar("T")
KEPT = 128
"""How many kinds of rule a cache remembers. What an optimizer uses lives as long as that does, and no longer."""
cached: Callable[[T], T] = functools.lru_cache(KEPT)  # type: ignore[assignment]  # mypy takes no class as hashable
PLAIN = frozenset({float, int, bool, type(None)})
_NUMBER = ...  # stands for a number in a kernel key


class _Record(NamedTuple):
    cls: type
    fields: tuple[Hashable, ...]


@cached
def names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


@cached
def flags(cls: type) -> dict[str, bool | None]:
    """The fields that are switches, whatever a caller passes for them. None is a value only where it is the default."""
    return {field.name: field.default for field in dataclasses.fields(cls) if _is_switch(field)}  # type: ignore[misc]


def _is_switch(field: "dataclasses.Field[Any]") -> bool:
    return isinstance(field.default, bool) or (field.default is None and str(field.type) == "bool | None")


@cached
def numbers(cls: type) -> tuple[str, ...]:
    """The fields whose defaults are numbers, or tuples of them, and those that are annotated so."""

    def is_numeric(field: "dataclasses.Field[Any]") -> bool:
        values = field.default if isinstance(field.default, tuple) else (field.default,)
        return field.type in (float, int) or any(type(value) in (float, int) for value in values)

    return tuple([field.name for field in dataclasses.fields(cls) if is_numeric(field)])


@cached
def optional(cls: type) -> dict[str, Any]:
    """The defaults of the fields that a group has only where they differ from it."""
    return {field.name: field.default for field in dataclasses.fields(cls) if field.metadata.get(OPTIONAL)}


def of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names(type(record))}


@cached
def _arguments(cls: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls) if field.init)


def check_rule(rule: object) -> None:
    """A rule is rebuilt from its fields alone, whenever one changes, so it can hold nothing else."""
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of a Rule, such as one of steepest.rules; got {rule!r}")
    check_record(rule, Rule)


def check_record(record: Any, base: Any) -> None:
    """Of a rule or a wrapper, with that `base` class."""
    cls = type(record)
    if cls.update is base.update and cls.direction is base.direction:
        raise TypeError(f"{cls.__name__} must define update() or direction()")
    if derived := {*vars(record), *names(cls)} - _arguments(cls):
        raise TypeError(
            f"{cls.__name__} sets {sorted(derived)}, which would not follow a schedule: "
            "make it a @dataclass(frozen=True), and compute from its fields in update() or in a property"
        )


def unchecked(cls: type[T], values: Mapping[str, Any]) -> T:
    """A dataclass built without its checks, which a traced value cannot take and a step has no time for."""
    record, defaults, set_field = object.__new__(cls), optional(cls), object.__setattr__
    for name in names(cls):
        set_field(record, name, values[name] if name in values else defaults[name])
    for name, default in flags(cls).items():
        if type(value := values.get(name, default)) is not bool and not (value is None is default):
            set_field(record, name, bool(value))
    return record


def plain(value: Any) -> Any:
    """NumPy's scalars as Python's, and any sequence as a tuple."""
    if type(value) in PLAIN or (type(value) is tuple and PLAIN.issuperset(map(type, value))):
        return value
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value


def split(value: Any, numbers: list[Value]) -> Hashable:
    """The kernel key of `value`. Its numbers are appended to `numbers`."""
    cls = type(value)
    if cls is float or cls is int or cls is torch.SymFloat:
        numbers.append(value)
        return _NUMBER
    if cls is bool or cls is str or value is None:
        return value  # type: ignore[no-any-return]
    if cls is tuple:
        return tuple([split(entry, numbers) for entry in value])
    if dataclasses.is_dataclass(cls):
        is_traced = torch.compiler.is_dynamo_compiling()  # then a class's fields cannot be read
        own = [field.name for field in dataclasses.fields(value)] if is_traced else names(cls)
        return _Record(cls, tuple([split(getattr(value, name), numbers) for name in own]))
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"a hyperparameter must be one number, got a tensor of shape {tuple(value.shape)}")
        numbers.append(value)
        return _NUMBER
    simpler = int(value) if cls is torch.SymInt else plain(value)
    return value if simpler is value else split(simpler, numbers)


def join(kernel_key: Hashable, number: Callable[[], Value]) -> Any:
    """The reverse of `split`, calling `number` for each number in turn."""
    if isinstance(kernel_key, _Record):
        values = [join(field, number) for field in kernel_key.fields]
        return unchecked(kernel_key.cls, dict(zip(names(kernel_key.cls), values, strict=True)))
    if type(kernel_key) is tuple:
        return tuple(join(entry, number) for entry in kernel_key)
    return number() if kernel_key is _NUMBER else kernel_key


def keys_of_fields(kernel_key: Any) -> tuple[Hashable, ...]:
    """Those of a dataclass's fields, from its own."""
    return kernel_key.fields  # type: ignore[no-any-return]


def count_numbers(kernel_key: Hashable) -> int:
    if isinstance(kernel_key, tuple):
        return sum(map(count_numbers, kernel_key))
    return kernel_key is _NUMBER


def has_records(kernel_key: Hashable) -> bool:
    """Whether it holds a dataclass, such as a rule within a rule."""
    return isinstance(kernel_key, _Record) or (isinstance(kernel_key, tuple) and any(map(has_records, kernel_key)))


def recording(cls: type[T], values: Mapping[str, Any]) -> tuple[T, set[str]]:
    """Like `unchecked`, with a set that collects the name of each field that is read."""
    record, reads = unchecked(_recorder(cls), values), set[str]()
    object.__setattr__(record, "_reads", reads)
    return record, reads


@cached
def _recorder(cls: type[T]) -> type[T]:
    own = frozenset(names(cls))

    def __getattribute__(self: object, name: str) -> Any:
        if name in own or name == "__dict__":
            object.__getattribute__(self, "_reads").update([name] if name in own else own)
        return object.__getattribute__(self, name)

    return type(cls.__name__, (cls,), {"__getattribute__": __getattribute__})
