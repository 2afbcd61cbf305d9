"""The Triton source of a pass's prologue and body."""

from collections.abc import Sequence
from typing import NamedTuple

from steepest.backends import table
from steepest.backends.triton import offsets, source, sums
from steepest.backends.triton.source import FORMS, STORAGE, field, indented, kernel, loaded, pointers, stored
from steepest.trace.graph import BLOCK, NIBBLES, Buffer, Kind, Level, Node
from steepest.trace.passes import Pass, Reduction, up_to_coefficients

CHUNK = 2048
PROLOGUE_RECORDS = 128
MARK = ("if chunk == 0:", "    tl.store(coefficients_ - 1, serial.to(tl.float64))")
"""Tells the host, should it ask after an interrupt, that this body has run."""
_BARRIER = "tl.debug_barrier()"  # a block's threads all read its old value before one replaces it
_MASKED_PART = 512  # elements at a time, where registers are short: each has an address of its own there
_MOST_STREAMS = 6  # of which a thread can hold 8 elements each in 64 registers, beside what codes need


class Tile(NamedTuple):
    """The elements that a block of threads steps, as expressions."""

    prefix: str  # of the names that its code defines
    position: str  # of each element in its tensor
    elements: str = "lane"  # offsets from the streams' addresses
    blocks: str = "block"
    mask: str | None = None  # None: all are there, at aligned addresses
    block_mask: str | None = None
    grad: str | None = None  # its values, if they are not to be loaded
    size: int = CHUNK


def _in_chunk(prefix: str, size: int, first: str, is_masked: bool, has_blocks: bool) -> tuple[Tile, list[str]]:
    """So many elements from the chunk's `first`, and the lines that define their offsets."""
    lane, block = f"{prefix}_lane", f"{prefix}_block"
    lines = [f"{lane} = {first} + tl.arange(0, {size})"]
    if has_blocks:
        lines = [
            f"{block} = {first} // {BLOCK} + tl.arange(0, {size // BLOCK})[:, None]",
            f"{lane} = {block} * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        ]
    masks = (f"{lane} < count", f"{block} * {BLOCK} < count") if is_masked else (None, None)
    position = f"start.to(tl.uint32) + {lane}.to(tl.uint32)"
    return Tile(prefix, position, lane, block, masks[0], masks[1], size=size), lines


def prologue(pass_: Pass, sampled: int = 0) -> str:
    """Every float has a lane for each record: the interpreter cannot broadcast a comparison of two single ones.

    `sampled` is the buffer that samples are taken of.
    """
    fields = table.fields_of(pass_)

    def number(buffer: Buffer, offset: str, mask: str) -> str:
        raw = f"tl.load({source.pointer_to(pass_, buffer)} + {offset}, mask={mask}, other=0)"
        return loaded(buffer.dtype, raw, "tl.float64") if buffer.dtype.is_floating_point else f"{raw}.to(tl.float64)"

    def given(node: Node) -> str | None:
        if node.op == "hyperparameter":
            return f"tl.load(hyperparameters_ + {field(table.HYPERPARAMETERS)} + {node.detail})"
        if node.op in ("seed", "place"):
            return f"{field(table.SEED if node.op == 'seed' else fields.places[node.detail])}.to(tl.uint32)"
        if node.op == "size":
            return f"{field(fields.sizes[node.detail])}.to(tl.float64)"
        if node.op == "norm":
            return "tl.load(norms_ + record)"
        if node.op == "shared":
            return f"tl.load(shared_ + {node.detail} + 0 * record)"
        if node.op == "constant" and node.kind is Kind.FLOAT:
            return f"tl.full([{PROLOGUE_RECORDS}], float('{node.detail!r}'), tl.float64)"
        if node.op == "load":
            return number(node.detail, "0", "active")
        if node.op == "sample":
            buffer, size = pass_.buffers[sampled], field(table.SIZE)
            index = "{} * {} // {}".format(size, *node.detail)
            offset = mapping.of(index) if (mapping := offsets.mapping(pass_, buffer)) else index
            return number(buffer, offset, f"active & ({size} > 0)")
        return None

    names = {node: f"v{index}" for index, node in enumerate(pass_.prologue)}
    lines = [
        *pointers(records="int64", grads="int64", hyperparameters="float64", shared="float64"),
        *pointers(norms="float64", coefficients="float64"),
        # Spare lanes repeat the last record, and store the same values.
        f"lane = tl.program_id(0) * {PROLOGUE_RECORDS} + tl.arange(0, {PROLOGUE_RECORDS})",
        "record = tl.minimum(lane, count - 1).to(tl.int64)",
        f"fields = records_ + record * {fields.count}",
        "active = tl.load(grads_ + record) != 0",
        *source.operations(pass_.prologue, names, "tl.float64", given),
        *(
            f"tl.store(coefficients_ + record * {len(pass_.coefficients)} + {index}, {names[node]}.to(tl.float64))"
            for node, index in pass_.coefficients.items()
        ),
    ]
    return kernel("steepest_prologue", "records, count, hyperparameters, grads, shared, norms, coefficients", lines)


def body(pass_: Pass) -> str:
    """One chunk. A full one with aligned addresses takes a path without masks, whose loads are 128 bits wide."""
    streams = {buffer: f"a{index}" for index, buffer in enumerate(pass_.streams)}

    def first_address(buffer: Buffer) -> str:
        element = "start // 2" if buffer.dtype == NIBBLES else "start"
        by_level = {Level.ELEMENT: element, Level.BLOCK: f"start // {BLOCK}"}
        offset = 0 if buffer in (*pass_.strided, *pass_.sampled) else by_level.get(buffer.level, 0)
        return f"{streams[buffer]} = {source.address(pass_, buffer)} + {offset} * {buffer.dtype.itemsize}"

    def through(prefix: str, size: int, first: str, is_masked: bool) -> list[str]:
        tile, lines = _in_chunk(prefix, size, first, is_masked, pass_.has_blocks)
        return [*lines, *path(pass_, streams, tile)]

    addresses = " | ".join(name for buffer, name in streams.items() if buffer.level is Level.ELEMENT) or "start"
    kinds = [each.kind for each in _folded(pass_)]
    work = scalar_stores(pass_, "start == 0") + [f"sum{i} = {sums.identity(kind)}" for i, kind in enumerate(kinds)]
    for index, copy in enumerate(pass_.copies.items()):
        work += _copy(pass_, f"copy{index}", *copy)
    for mapping, name in _mappings(pass_).items():
        work += mapping.of_start(name, CHUNK)
    masked = through("m", CHUNK, "0", is_masked=True)
    if pass_.is_compact or _mappings(pass_):
        loop = [*through("m", _MASKED_PART, "part", is_masked=True), f"part += {_MASKED_PART}"]
        masked = ["part = 0", "while part < count:", indented(loop)]
    if pass_.streams or pass_.reductions:
        work += [f"if (count == {CHUNK}) & ((({addresses}) & 15) == 0):", indented(through("f", CHUNK, "0", False))]
        work += ["else:", indented(masked)]
    work += [f"tl.store(partials_ + chunk * {len(kinds)} + {index}, sum{index})" for index in range(len(kinds))]
    lines = [
        *source.find_chunk(table.fields_of(pass_).count, CHUNK),
        *pointers(coefficients="float64", partials="float64"),
        *map(first_address, streams),
        f"if {is_taken(pass_)}:",
        indented(work),
        *MARK,
    ]
    return kernel(_name(pass_), "records, chunk_records, grads, coefficients, partials, serial", lines)


def _name(pass_: Pass) -> str:
    if not pass_.is_compact:
        return "steepest_step"
    has_much = len(pass_.streams) > _MOST_STREAMS or any(buffer.dtype == NIBBLES for buffer in pass_.streams)
    return source.CROWDED if _mappings(pass_) or (pass_.has_blocks and has_much) else source.COMPACT


def _folded(pass_: Pass) -> list[Reduction]:
    """Those to one number, of which each chunk has a share. A last pass has gauges in place of the others."""
    return [*pass_.reductions_to(Level.TENSOR), *pass_.gauges]


def _mappings(pass_: Pass) -> dict[offsets.Mapping, str]:
    """With the prefix of each one's names."""
    found = dict.fromkeys(filter(None, [offsets.mapping(pass_, buffer) for buffer in pass_.streams]))
    return {mapping: f"map{index}_" for index, mapping in enumerate(found)}


def is_taken(pass_: Pass) -> str:
    return "active" if pass_.skip is None else f"active & ({source.coefficient(pass_, pass_.skip)} == 0)"


def scalar_stores(pass_: Pass, is_first: str) -> list[str]:
    lines = [
        f"tl.store({source.pointer_to(pass_, buffer)}, {stored(buffer.dtype, source.coefficient(pass_, node))})"
        for buffer, node in pass_.scalar_stores.items()
    ]
    return [f"if {is_first}:", indented(lines)] if lines else []


def path(pass_: Pass, streams: dict[Buffer, str], tile: Tile) -> list[str]:
    """The stores, and the tile's share of each reduction to one number."""
    floats, prefix, reductions = STORAGE[pass_.dtype], tile.prefix, _folded(pass_)
    stores = {buffer: pass_.stores[buffer] for buffer in streams if buffer in pass_.stores}
    nodes = up_to_coefficients([*stores.values(), *(each.operand for each in reductions)])
    names = {node: f"{prefix}{index}" for index, node in enumerate(nodes)}

    def access(buffer: Buffer, *value: str) -> str:
        offset, mask = (tile.blocks, tile.block_mask) if buffer.level is Level.BLOCK else (tile.elements, tile.mask)
        if mapping := offsets.mapping(pass_, buffer):
            offset = mapping.of_lanes(_mappings(pass_)[mapping], tile.elements)
        elif buffer in pass_.sampled:
            offset, mask = source.sampled_access(pass_, buffer, f"start + {tile.elements}", mask)
        elif buffer.dtype == NIBBLES:
            offset = f"({tile.blocks} * {BLOCK // 2} + tl.arange(0, {BLOCK // 2})[None, :])"
            mask = mask and f"2 * {offset} < count"
        return ", ".join([f"{prefix}{streams[buffer]} + {offset}", *value, *([f"mask={mask}"] if mask else [])])

    def given(node: Node) -> str | None:
        if node in pass_.coefficients:
            return source.in_body(pass_, node)
        if node.op == "load" and node.detail == pass_.buffers[0] and tile.grad:
            return tile.grad
        if node.op == "load" and node.detail.dtype == NIBBLES:
            pairs = loaded(NIBBLES, f"tl.load({access(node.detail)})", floats)
            return f"tl.interleave({pairs} & 15, {pairs} >> 4)"
        if node.op == "load":
            return loaded(node.detail.dtype, f"tl.load({access(node.detail)})", floats)
        if node.op == "index":
            return tile.position
        if node.op == "block_max":  # floats that are not negative are ordered like their bits, NaN above all
            words = FORMS["to_bits"].format(names[node.args[0]])
            words = f"tl.where({tile.mask}, {words}, 0)" if tile.mask else words
            return FORMS["from_bits"].format(f"tl.max({words}, axis=1, keep_dims=True)", floats=floats)
        return None

    lines, computed = list[str](), set[Node]()

    def compute(wanted: Sequence[Node]) -> None:
        lines.extend(source.operations([x for x in wanted if x not in computed], names, floats, given, pass_.rough))
        computed.update(wanted)

    for buffer, name in streams.items() if nodes else ():
        pointer = source.pointer(name, STORAGE[buffer.dtype])
        aligned = not tile.mask and buffer.level is Level.ELEMENT
        lines.append(f"{prefix}{name} = " + (f"tl.multiple_of({pointer}, 16)" if aligned else pointer))
    compute([node for node in nodes if node.op == "load"])  # so that none waits behind a barrier
    # Each store comes as early as it can, which frees its registers.
    needs = {buffer: up_to_coefficients([node]) for buffer, node in stores.items()}
    for buffer in sorted(stores, key=lambda buffer: (buffer.level is Level.BLOCK, len(needs[buffer]))):
        compute(needs[buffer])
        if buffer.level is Level.BLOCK and _BARRIER not in lines:
            lines.append(_BARRIER)
        node = stores[buffer]
        value, unless = names[node], pass_.unless.get(buffer)
        if buffer.dtype == NIBBLES:
            codes = f"tl.where({tile.mask}, {value} & 15, 0)" if tile.mask else f"{value} & 15"
            lines.append(
                f"{value}_low, {value}_high = tl.split(tl.reshape({codes}, {tile.size // BLOCK}, {BLOCK // 2}, 2))"
            )
            value = f"({value}_low | {value}_high << 4)"
        store = f"tl.store({access(buffer, stored(buffer.dtype, value, node.kind))})"
        lines += [store] if unless is None else [f"if {source.coefficient(pass_, unless)} == 0:", indented([store])]
    compute(nodes)
    for index, (_, kind, operand) in enumerate(reductions):
        lines.append(f"{prefix}term{index} = {sums.term(kind, names[operand], f'{tile.elements} < count')}")
        lines.append(f"{prefix}share{index} = {sums.of_tile(kind, f'{prefix}term{index}')}")
        lines.append(sums.combine(kind, f"sum{index}", f"{prefix}share{index}"))
    return lines


def _copy(pass_: Pass, name: str, target: Buffer, origin: Buffer) -> list[str]:
    """A record's chunks take its pieces in turn."""
    values, offsets = field(table.fields_of(pass_).copied[target]), f"{name} + tl.arange(0, {CHUNK})"
    mask = f"mask={offsets} < {values}"
    loop = [
        f"{name}_values = tl.load({source.pointer_to(pass_, origin)} + {offsets}, {mask})",
        f"tl.store({source.pointer_to(pass_, target)} + {offsets}, {stored(target.dtype, f'{name}_values')}, {mask})",
        f"{name} += tl.maximum(({field(table.SIZE)} + {CHUNK - 1}) // {CHUNK}, 1) * {CHUNK}",
    ]
    return [f"{name} = start", f"while {name} < {values}:", indented(loop)]
