"""Plain-text tables."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    line = lambda row: "  ".join(map(str.ljust, row, widths)).rstrip()
    return "\n".join(map(line, [header, *rows]))
