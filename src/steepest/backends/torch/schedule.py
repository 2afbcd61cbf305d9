"""A pass's body in few tensor operations and few new tensors, since each operation is a pass over memory."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from steepest.backends.torch.operations import as_tensor
from steepest.trace import graph
from steepest.trace.graph import Buffer, Kind, Level, Node, Value
from steepest.trace.passes import LAST, Pass, kept_with_pass

Function = Callable[..., torch.Tensor]
_LARGEST_FACTOR = torch.finfo(torch.float32).max  # that torch takes as a keyword
_PLAIN: dict[str, Function] = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "sqrt")}
_PLAIN |= {"minimum": torch.minimum, "maximum": torch.maximum}
_BOUNDED: dict[str, Function] = {"minimum": torch.clamp_max, "maximum": torch.clamp_min}  # faster, by a number


class Operation(NamedTuple):
    function: Function | None  # one of torch's that takes `out`. None: its node's own operation, on any values
    args: Sequence[Node]
    keyword: str | None = None  # by which it takes a factor: `sign`, times the last of `args` if that is the host's
    sign: int = 1

    def bound(self, args: list[Value], out: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        """It runs no Python, so Ctrl-C cannot split it."""
        assert self.function is not None
        if self.function in (torch.minimum, torch.maximum) and not isinstance(args[1], torch.Tensor):
            args[1] = as_tensor(self.args[1], args[1], args[0].dtype, args[0].device)
        if self.function in (torch.clamp, *_BOUNDED.values()):  # torch refuses a bound that the dtype cannot hold
            args[1:] = [x * math.inf if abs(x) > torch.finfo(args[0].dtype).max else x for x in args[1:]]
        if self.keyword is None:
            return functools.partial(self.function, *args, out=out)
        factor = self.sign * (1 if isinstance(args[-1], torch.Tensor) else args.pop())
        if abs(factor) > _LARGEST_FACTOR:
            args[1], factor = args[1] * factor, 1
        return functools.partial(self.function, *args, **{self.keyword: factor}, out=out)


class Step(NamedTuple):
    node: Node
    operation: Operation
    out: Buffer | int | None  # the buffer that is to hold the result, or the number of a temporary that is free
    freed: Sequence[Node]


class Schedule:
    """For a run in which the coefficients and constants `on_host` are Python's numbers, some 0 or false.

    Unless it is `in_place`, every result is a new tensor, as autograd and torch's transforms need.
    """

    def __init__(self, pass_: Pass, on_host: frozenset[Node], zeros: frozenset[Node], in_place: bool) -> None:
        self._on_host, self._in_place = on_host, in_place
        self._full: set[Node] = set()  # the tensors that have every element
        self.results = self._decided(pass_, zeros)  # what is stored, and what is reduced
        nodes = [node for node in graph.ordered(self.results.values(), _varies) if _varies(node)]
        self._uses = Counter([*self.results.values(), *(arg for node in nodes for arg in node.args)])
        self._operations: dict[Node, Operation] = {}
        for node in nodes:
            self._operations[node] = self._operation(node)
        kept = set(self.results.values())
        last = {x: node for node, own in self._operations.items() for x in filter(_varies, own.args) if x not in kept}
        viewed = {node.args[0] for node in nodes if node.op == "to_bits"}
        homes = {node: buffer for buffer, node in self.results.items() if _is_plain(buffer, node, pass_)}
        read = {node.detail: node for node in nodes if node.op == "load"}
        self.steps, spent, taken = [], set[Node](), dict[Node, int]()
        for node, operation in self._operations.items():
            freed = [arg for arg in dict.fromkeys(operation.args) if last.get(arg) is node]
            spent.update(set(freed) - viewed)
            out: Buffer | int | None = None
            if operation.function and in_place:
                used = {number for each, number in taken.items() if each not in spent}
                if node in homes and (homes[node] not in read or read[homes[node]] in spent):
                    out = homes[node]
                elif node not in viewed:  # which may outlive its last use
                    out = taken[node] = next(number for number in itertools.count() if number not in used)
            self.steps.append(Step(node, operation, out, freed))

    def _decided(self, pass_: Pass, zeros: frozenset[Node]) -> Mapping[Buffer, Node]:
        """The results, without the choices that the host can make, and the terms that a setting turns off."""
        own, levels = {node: node for node in pass_.body}, dict[Node, int]()
        for node in filter(_varies, pass_.body):
            args = tuple([own[arg] for arg in node.args])
            if node.op == "where" and args[0] in self._on_host:
                own[node] = args[2] if args[0] in zeros else args[1]
                continue
            if node.op == "add" and args[1] in zeros and args[1].op != "constant":
                own[node] = args[0]
                continue
            extreme = _extreme(node) if node.op == "where" and node.kind is Kind.FLOAT else None
            own[node] = Node(extreme or node.op, args[1:] if extreme else args, node.kind, node.level, node.detail)
            level = node.detail.level if node.op == "load" else 0 if args else node.level
            levels[own[node]] = functools.reduce(operator.or_, [levels.get(arg, 0) for arg in own[node].args], level)
            if node.level is Level.ELEMENT and levels[own[node]] == Level.ELEMENT:
                self._full.add(own[node])
        stores = {buffer: own[node] for buffer, node in pass_.stores.items() if buffer.level > Level.TENSOR}
        return stores | {each.result: own[each.operand] for each in (*pass_.reductions, *pass_.gauges)}

    def _operation(self, node: Node) -> Operation:
        is_plain = node in self._full and node.op in _PLAIN and node.kind is Kind.FLOAT
        if not is_plain or any(x.level is Level.BLOCK for x in node.args) or (node.op == "sqrt" and not self._in_place):
            return Operation(None, node.args)
        orders = [node.args, node.args[::-1]] if node.op not in ("sub", "div") else [node.args]
        orders = [args for args in orders if _varies(args[0])]
        orders.sort(key=lambda args: not self._full.issuperset(args[-1].args))  # a term of two tensors saves more
        if self._in_place and node.op in _BOUNDED and orders and orders[0][1] in self._on_host:
            value, bound = orders[0]
            if node.op == "minimum" and self._is_only(value, torch.clamp_min):
                return Operation(torch.clamp, (*self._operations.pop(value).args, bound))
            return Operation(_BOUNDED[node.op], (value, bound))
        for base, term in orders if node.op in ("add", "sub") else ():
            if self._is_only(term, torch.mul, torch.div):
                sign, (x, y) = 1 if node.op == "add" else -1, self._operations[term].args
                if y not in self._on_host:
                    return self._product(torch.addcmul if term.op == "mul" else torch.addcdiv, sign, base, term)
                if term.op == "mul":
                    del self._operations[term]
                    if sign == 1 and self._is_only(x, torch.sub) and x.args[1] is base:
                        return Operation(torch.lerp, (base, self._operations.pop(x).args[0], y))
                    return Operation(torch.add, (base, x, y), "alpha", sign)
        return Operation(_PLAIN[node.op], orders[0]) if orders else Operation(None, node.args)

    def _product(self, function: Function, sign: int, base: Node, term: Node) -> Operation:
        x, y = self._operations.pop(term).args
        if self._is_only(x, torch.mul) and self._operations[x].args[1] in self._on_host:
            x, factor = self._operations.pop(x).args
            return Operation(function, (base, x, y, factor), "value", sign)
        return Operation(function, (base, x, y), "value", sign)

    def _is_only(self, node: Node, *functions: Function) -> bool:
        """Whether it is the result of one of these, and has one use, which can then take it in."""
        return self._uses[node] == 1 and node in self._operations and self._operations[node].function in functions


of = kept_with_pass(Schedule)


def _extreme(where: Node) -> str | None:
    """Whether it is a `"minimum"` or a `"maximum"`, which takes a tenth of the time of comparing and choosing."""
    test, a, b = where.args
    if test.op == "or" and test.args[1].op == "ne" and all(arg is a for arg in test.args[1].args):
        test = test.args[0]
    elif a.op != "constant" or math.isnan(a.detail):  # then a NaN in `a` would not win
        return None
    if test.op not in ("gt", "lt") or {*map(id, test.args)} != {id(a), id(b)}:
        return None
    return "maximum" if (test.op == "gt") == (test.args[0] is a) else "minimum"


def _is_plain(buffer: Buffer, node: Node, pass_: Pass) -> bool:
    """Whether it is always stored, and as it is."""
    is_as_it_is = node.kind is Kind.FLOAT and buffer[1:] == (pass_.dtype, Level.ELEMENT, 1)
    return is_as_it_is and pass_.stage == LAST and pass_.skip is None and buffer not in pass_.unless


def _varies(node: Node) -> bool:
    return node.level > Level.TENSOR
