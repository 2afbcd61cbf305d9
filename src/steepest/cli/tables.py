"""Text in columns."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others, which hold numbers, to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows)
