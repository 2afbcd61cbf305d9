"""The IR of a pass's kernels. Chunks do not depend on the number of threads, so neither do results."""

from collections.abc import Iterator
from contextlib import contextmanager

from steepest.backends import table
from steepest.backends.llvm import arithmetic, axes, body, job, pieces, strides
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I32, I64, PTR, VOID, Function, Type, Val, constant
from steepest.backends.llvm.job import Chunk, JobField, Record
from steepest.backends.llvm.target import Target
from steepest.trace.graph import Buffer, Node
from steepest.trace.passes import Pass

_FLUSH_SUBNORMALS = 0x8040  # MXCSR's FTZ and DAZ bits


def step(pass_: Pass, target: Target) -> str:
    """`prologue` is for records, `chunks` runs the body, and `fold`, for records again, completes the reductions."""
    module = job.module_for(target)
    with (
        module.function("prologue", PTR, I64, I64) as f,
        job.each_record(f, pass_) as record,
        f.when(record.has_gradient()),
    ):
        prologue(record)
    body.define(module, pass_, target, pieces.streams(pass_), cached=pieces.staged(pass_))
    with (
        module.function("chunks", PTR, I64, I64) as f,
        flushing_subnormals(f, target),
        job.each_chunk(f, pass_) as chunk,
        f.when(is_taken(chunk.record)),
    ):
        with f.when(f.binary("icmp eq", chunk.start, 0)):
            store_scalars(chunk.record)
        for copy in pass_.copies.items():
            _copy(chunk, *copy)
        with f.when(f.binary("icmp sgt", chunk.length, 0)):
            pieces.run_chunk(chunk, body.unit(pass_, target))
    with module.function("fold", PTR, I64, I64) as f, job.each_record(f, pass_) as record:
        for reduction in pass_.reductions:
            axes.Sums(record, reduction).fold()
    return str(module)


@contextmanager
def flushing_subnormals(f: Function, target: Target) -> Iterator[None]:
    """On x86 a subnormal operand can cost a hundred cycles, and moments that get no gradient decay into them."""
    if not target.is_x86:
        yield
        return
    saved, flushing = f.local(I32), f.local(I32)
    f.external(VOID, "llvm.x86.sse.stmxcsr", saved)
    f.store(f.binary("or", f.load(I32, saved), _FLUSH_SUBNORMALS), flushing)
    f.external(VOID, "llvm.x86.sse.ldmxcsr", flushing)
    yield
    f.external(VOID, "llvm.x86.sse.ldmxcsr", saved)


def prologue(record: Record, sampled: int = 0) -> None:
    """`sampled` is the buffer that samples are taken of."""
    f, pass_ = record.f, record.pass_
    hyperparameters = f.at(job.field(f, PTR, JobField.HYPERPARAMETERS), "double", record.field(table.HYPERPARAMETERS))
    values: dict[Node, Val] = {}
    for node in pass_.prologue:
        if node.op == "hyperparameter":
            values[node] = f.load(F64, hyperparameters, node.detail)
        elif node.op == "shared":
            values[node] = f.load(F64, job.field(f, PTR, JobField.SHARED), node.detail)
        elif node.op == "norm":
            values[node] = f.load(F64, job.field(f, PTR, JobField.NORMS), record.number)
        elif node.op in ("seed", "place"):
            field = table.SEED if node.op == "seed" else table.fields_of(pass_).places[node.detail]
            values[node] = f.cast("trunc", record.field(field), "i32")
        elif node.op == "size":
            values[node] = f.cast("sitofp", record.field(table.fields_of(pass_).sizes[node.detail]), "double")
        elif node.op == "load":
            values[node] = arithmetic.load_scalar(f, node.detail.dtype, record.address(node.detail))
        elif node.op == "sample":
            values[node] = _sample(record, pass_.buffers[sampled], *node.detail)
        else:
            values[node] = arithmetic.operate(f, node, [values[arg] for arg in node.args], F64)
    coefficients = record.coefficients()
    for node, index in pass_.coefficients.items():
        f.store(arithmetic.to_coefficient(f, values[node]), coefficients, index)


def _sample(record: Record, buffer: Buffer, numerator: int, denominator: int) -> Val:
    f, size = record.f, record.field(table.SIZE)
    value = f.variable(constant(F64, 0))
    with f.when(f.binary("icmp sgt", size, 0)):
        index = f.binary("udiv", f.binary("mul", size, numerator), denominator)
        index = strides.offset(record, index) if record.pass_.is_strided(buffer) else index
        element = arithmetic.at(f, buffer.dtype, record.address(buffer), index)
        f.store(arithmetic.load_scalar(f, buffer.dtype, element), value)
    return f.load(F64, value)


def _coefficient(record: Record, node: Node) -> Val:
    return record.f.load(F64, record.coefficients(), record.pass_.coefficients[node])


def is_taken(record: Record) -> Val:
    if record.pass_.skip is None:
        return record.has_gradient()
    is_kept = record.f.binary("fcmp oeq", _coefficient(record, record.pass_.skip), 0)
    return record.f.binary("and", record.has_gradient(), is_kept)


def store_scalars(record: Record) -> None:
    for buffer, node in record.pass_.scalar_stores.items():
        arithmetic.store_scalar(record.f, buffer.dtype, record.address(buffer), _coefficient(record, node))


def _copy(chunk: Chunk, target: Buffer, source: Buffer) -> None:
    """Each of a record's chunks takes an equal share."""
    record, f = chunk.record, chunk.record.f
    chunks = f.divided_up(record.field(table.SIZE), record.chunk_length())
    chunks = f.select(f.binary("icmp eq", chunks, 0), constant(I64, 1), chunks)
    values = record.field(table.fields_of(record.pass_).copied[target])
    old, new = record.address(target), record.address(source)
    start, stop = (
        f.binary("udiv", f.binary("mul", values, f.binary("add", chunk.position, i)), chunks) for i in (0, 1)
    )

    def copy(index: Val, lanes: int) -> None:
        value = arithmetic.load(f, source.dtype, new, index, Type(STORAGE[source.dtype], lanes))
        arithmetic.store(f, target.dtype, old, index, value)

    axes.each_vector(f, start, stop, copy)
