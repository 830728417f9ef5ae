"""A zoo's result for the terminal, for a model card, and as JSON."""

import re
import sys
from dataclasses import asdict, fields
from typing import Any

from onnxhone.report.figures import byte_size, percent, picked, printable, times, versioned_json
from onnxhone.report.tables import table
from onnxhone.zoo.records import Figures, Row, ZooResult

# An underscore within a word is plain text already, and file names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def _measured(figures: Figures | None) -> list[str]:
    if figures is None:
        return ["", "", ""]
    return [
        byte_size(figures.size_bytes),
        "" if figures.speedup is None else times(figures.speedup),
        "" if figures.agreement is None else percent(figures.agreement),
    ]


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text).replace("\n", "\\n"))


def _markdown_cells(row: Row) -> list[str]:
    names = [_as_text(text) for text in (row.path, row.model, row.variant)]
    if row.figures is None or not row.available:
        return [*names, "no", *_measured(None)]
    size, speedup, agreement = _measured(row.figures)
    if row.figures.verdict in ("provisional", "unverified"):  # A model card must not claim more than was shown.
        agreement = f"{agreement} ({row.figures.verdict})" if agreement else row.figures.verdict
    return [*names, "yes", size, speedup, agreement]


def zoo_markdown(result: ZooResult) -> str:
    lines = [
        ["Path", "Model", "Variant", "Available", "Size", "Speed-up", "Agreement"],
        ["---"] * 4 + ["---:"] * 3,
        *map(_markdown_cells, result.variants),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _row_dict(row: Row) -> dict[str, Any]:
    return picked(row, "model variant path status available") | {
        **(asdict(row.figures) if row.figures else {member.name: None for member in fields(Figures)}),
        "error": row.error and {"cause": row.error.cause, "hint": row.error.hint},
    }


def zoo_json(result: ZooResult) -> str:
    return versioned_json({"folder": str(result.folder), "variants": list(map(_row_dict, result.variants))})


def print_zoo(result: ZooResult) -> None:
    header = ("model", "variant", "status", "verdict", "size", "speed-up", "agreement", "path")
    rows = [
        (
            row.model,
            row.variant,
            row.status,
            row.figures.verdict if row.figures else "",
            *_measured(row.figures),
            row.path,
        )
        for row in result.variants
    ]
    print(table(header, rows, right=(4, 5, 6)))


def print_problems(result: ZooResult) -> None:
    """On stderr, and once each, however many variants it stopped."""
    problems: dict[tuple[str, str], list[str]] = {}
    for row in result.variants:
        if row.error is not None:
            problems.setdefault(("error", str(row.error)), []).append(f"{row.model}:{row.variant}")
        elif row.figures is not None and not row.available:
            text = "; ".join([row.figures.reason, *row.figures.notes])
            problems.setdefault(("rejected", text), []).append(f"{row.model}:{row.variant}")
    for (kind, text), titles in problems.items():
        print(printable(f"{kind}: {', '.join(titles)}: {text}"), file=sys.stderr)
