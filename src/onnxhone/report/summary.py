"""Models side by side: their interfaces, operators and sizes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, name_of, required_inputs
from onnxhone.model.opsets import opset_of
from onnxhone.report.figures import byte_size
from onnxhone.report.tables import Row, table

_LONGEST_DIM = 24

_HIDDEN_MAP = re.compile(r"opaque\(domain='map', name='(.*?)'\)")


def _dim_text(dim: int | ir.SymbolicDim) -> str:
    text = str(dim) if isinstance(dim, int) else dim.value or "?"
    return text if len(text) <= _LONGEST_DIM else text[: _LONGEST_DIM - 3] + "..."


def type_text(value: ir.Value) -> str:
    return "?" if value.type is None else _HIDDEN_MAP.sub(r"map(\1)", str(value.type).lower())


def _signature(value: ir.Value) -> str:
    return type_text(value) + ("" if value.shape is None else f"[{','.join(map(_dim_text, value.shape))}]")


def _operator(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


@dataclass(frozen=True)
class Summary:
    title: str
    versions: str
    interface: dict[str, str]
    operators: Counter[str]
    size: int

    @classmethod
    def of(cls, title: str, model: ir.Model, size: int) -> "Summary":
        sides = (("input", required_inputs(model)), ("output", model.graph.outputs))
        interface = {f"{side} {value.name}": _signature(value) for side, values in sides for value in values}
        versions = f"{opset_of(model)} / {model.ir_version}"
        return cls(title, versions, interface, Counter(map(_operator, all_nodes(model.graph))), size)


def side_by_side(summaries: Sequence[Summary], more: Sequence[Row] = ()) -> str:
    tensors = dict.fromkeys(name for summary in summaries for name in summary.interface)
    operators = sorted({name for summary in summaries for name in summary.operators})
    rows: list[Row] = [
        ["opset / IR", *(summary.versions for summary in summaries)],
        *([name, *(summary.interface.get(name, "") for summary in summaries)] for name in tensors),
        None,
        *([name, *(summary.operators[name] for summary in summaries)] for name in operators),
        None,
        ["nodes, less Constant", *(s.operators.total() - s.operators["Constant"] for s in summaries)],
        ["size", *(byte_size(summary.size) for summary in summaries)],
        *more,
    ]
    return table(["", *(summary.title for summary in summaries)], rows, right=range(1, len(summaries) + 1))


def node_listing(model: ir.Model) -> str:
    """CSV with a row for each output of each node."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["NodeName", "OpType", "OutputDtype", "OutputShape"])
    for node in all_nodes(model.graph):
        for value in filter(name_of, node.outputs):
            cells = [
                node.name or "",
                _operator(node),
                type_text(value),
                "" if value.shape is None else str(value.shape),
            ]
            # A spreadsheet would run a cell that starts like a formula.
            writer.writerow(f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell for cell in cells)
    return text.getvalue()
