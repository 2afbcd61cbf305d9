"""The vector loop of a program."""

from collections.abc import Sequence

import torch

from steepest.backends.llvm import arithmetic
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I32, VOID, Function, Type, Val, constant
from steepest.graph import BLOCK, Column, Kind, Level, Node, Program, ordered

CACHE_LINE = 64
_PREFETCH_BYTES = 320


def prefetch(f: Function, pointer: Val, index: Val, dtype: torch.dtype, lanes: int) -> None:
    """The processor's own prefetcher stops at each page's end. A prefetch past the tensor's end cannot fault."""
    here = f.at(pointer, STORAGE[dtype], index)
    for line in range(0, lanes * dtype.itemsize, CACHE_LINE):
        read, keep, data = (constant(I32, flag) for flag in (0, 3, 1))
        f.external(VOID, "llvm.prefetch.p0", f.at(here, "i8", _PREFETCH_BYTES + line), read, keep, data)


class Body:
    """Emits `body(coefficients, first element, count, *pointers)`, for a count of whole vectors or whole blocks.

    Where the program has blocks, each takes several passes: one more after each maximum that must be known
    before going on. Values that a later pass needs wait on the stack.
    """

    def __init__(self, f: Function, program: Program, floats: Type, columns: Sequence[Column]) -> None:
        self.f, self.program, self.floats = f, program, floats
        self.coefficients, self.first, self.count, *pointers = f.args
        self.pointers = dict(zip(columns, pointers, strict=True))
        self.scalars: dict[Node, Val] = {}  # of coefficients and blocks
        self.vectors: dict[Node, Val] = {}  # the same in every lane
        self.waiting: dict[Node, Val] = {}
        self.passes: dict[Node, int] = {}  # how many must end before a node is known
        for node in program.body:
            earlier = [self.passes[arg] for arg in node.args] if node.level > Level.TENSOR else []
            self.passes[node] = max(earlier, default=0) + (node.op == "block_max")

    def emit(self) -> None:
        f = self.f
        for node in self.program.body:
            if node in self.program.coefficients:
                value = f.load(F64, self.coefficients, self.program.coefficients[node])
                self._know(node, arithmetic.from_coefficient(f, node, value, self.floats.scalar))
            elif node.op == "constant":
                self._know(node, arithmetic.operate(f, node, [], Type(self.floats.scalar)))
        if not self.program.has_blocks:
            with f.loop(0, self.count, self.floats.lanes) as index:
                self._vector(0, index, index)
            return
        with f.loop(0, self.count, BLOCK) as start:
            for number in range(max(self.passes.values()) + 1):
                self._block(number, f.binary("udiv", start, BLOCK))
                self._pass(number, start)

    def _know(self, node: Node, scalar: Val) -> None:
        self.scalars[node], self.vectors[node] = scalar, self.f.splat(scalar, self.floats.lanes)

    def _stores(self, number: int, level: Level) -> dict[Column, Node]:
        stores = self.program.stores.items()
        return {column: node for column, node in stores if column.level is level and self.passes[node] == number}

    def _maxima(self, number: int) -> list[Node]:
        return [node for node, passes in self.passes.items() if node.op == "block_max" and passes == number + 1]

    def _block(self, number: int, block: Val) -> None:
        """What is one number for the block, and known before pass `number`."""
        f, floats = self.f, Type(self.floats.scalar)
        for node, passes in self.passes.items():
            if node.level is Level.BLOCK and passes == number and node not in self.scalars:
                if node.op == "load":
                    self._know(node, arithmetic.load(f, node.detail.dtype, self.pointers[node.detail], block, floats))
                else:
                    self._know(node, arithmetic.operate(f, node, [self.scalars[arg] for arg in node.args], floats))
        for column, node in self._stores(number, Level.BLOCK).items():
            arithmetic.store(f, column.dtype, self.pointers[column], block, self.scalars[node])

    def _pass(self, number: int, start: Val) -> None:
        # Floats that are not negative are ordered like their bits, among which NaN is the largest.
        f, words = self.f, self.floats.of("i32")
        maxima = {node: f.local(words) for node in self._maxima(number)}
        for largest in maxima.values():
            f.store(constant(words, 0), largest)
        with f.loop(0, BLOCK, words.lanes) as offset:
            values = self._vector(number, f.binary("add", start, offset), offset)
            for node, largest in maxima.items():
                found = f.cast("bitcast", arithmetic.resize(f, values[node.args[0]], "float"), "i32")
                f.store(f.external(words, f"llvm.umax.{words.suffix}", f.load(words, largest), found), largest)
        for node, largest in maxima.items():
            word = f.external(I32, f"llvm.vector.reduce.umax.{words.suffix}", f.load(words, largest))
            self._know(node, arithmetic.resize(f, f.cast("bitcast", word, "float"), self.floats.scalar))

    def _nodes(self, number: int, known: set[Node]) -> list[Node]:
        """What pass `number` computes or reads. The first loads everything, before anything is overwritten."""
        roots = [node for node in self.passes if node.op == "load" and number == 0]
        roots += [*self._stores(number, Level.ELEMENT).values(), *(node.args[0] for node in self._maxima(number))]
        nodes = ordered(roots, enter=lambda node: node.level is Level.ELEMENT and node not in known)
        return [node for node in nodes if node.level is Level.ELEMENT]

    def _vector(self, number: int, index: Val, offset: Val) -> dict[Node, Val]:
        """One vector's share of pass `number`. It is at `index` in the tensors, and at `offset` in its block."""
        f, values = self.f, dict(self.vectors)
        nodes = self._nodes(number, set(self.waiting))
        for node in nodes:
            if node in self.waiting:
                values[node] = f.load(arithmetic.type_of(node, self.floats), self.waiting[node], offset)
            elif node.op == "load":
                prefetch(f, self.pointers[node.detail], index, node.detail.dtype, self.floats.lanes)
                values[node] = arithmetic.load(f, node.detail.dtype, self.pointers[node.detail], index, self.floats)
            elif node.op == "index":
                first = f.splat(f.cast("trunc", f.binary("add", self.first, index), "i32"), self.floats.lanes)
                lanes = ", ".join(f"i32 {lane}" for lane in range(self.floats.lanes))
                values[node] = f.binary("add", first, Val(first.type, f"<{lanes}>"))
            else:
                values[node] = arithmetic.operate(f, node, [values[arg] for arg in node.args], self.floats)
        for column, node in self._stores(number, Level.ELEMENT).items():
            arithmetic.store(f, column.dtype, self.pointers[column], index, values[node])
        known = {node for node in nodes if node.kind is not Kind.BOOL}  # a condition is cheaper to find again
        for later in range(number + 1, max(self.passes.values()) + 1):
            for node in self._nodes(later, known | set(self.waiting)):
                if node in known and node not in self.waiting:
                    self.waiting[node] = f.local(Type(values[node].type.scalar, BLOCK))
                    f.store(values[node], self.waiting[node], offset)
        return values
