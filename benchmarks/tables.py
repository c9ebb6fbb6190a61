"""Prints the benchmarks' results as Markdown tables that also read well in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column that has a number is aligned right."""
    rows = list(rows)
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(header))]
    cells = [list(header), *([_text(cell) for cell in row] for row in rows)]
    widths = [max(3, *(len(row[i]) for row in cells)) for i in range(len(header))]
    columns = list(zip(widths, numeric, strict=True))
    cells.insert(1, ["-" * (width - right) + ":" * right for width, right in columns])
    print(f"\n{title}\n")
    for row in cells:
        fitted = zip(row, columns, strict=True)
        aligned = (text.rjust(w) if right else text.ljust(w) for text, (w, right) in fitted)
        print(f"| {' | '.join(aligned)} |", flush=True)


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return f"{cell:,}" if isinstance(cell, int) else "" if cell is None else str(cell)
