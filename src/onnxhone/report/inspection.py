"""What is in a model's file, for the terminal and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from onnxhone.model.graph import name_of, required_inputs
from onnxhone.model.io.save import stored_size
from onnxhone.model.io.skeleton import map_tensors
from onnxhone.pipeline.workload import LayerWork, Workload, workload
from onnxhone.report.figures import brief, byte_size, magnitude, picked, versioned_json
from onnxhone.report.summary import Summary, side_by_side, type_text
from onnxhone.report.tables import Row, table
from onnxhone.targets.rules import Finding
from onnxhone.targets.target import Target

_LONGEST_VALUE = 60


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> "Tensor":
        dims = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
        return cls(name_of(value), type_text(value), dims)


@dataclass(frozen=True)
class Stored:
    parameters: int = 0
    size_bytes: int = 0


def _weights_by_type(model: ir.Model) -> dict[str, Stored]:
    found: dict[str, Stored] = {}

    def count(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        kind = str(tensor.dtype).lower()
        before = found.get(kind, Stored())
        found[kind] = Stored(before.parameters + tensor.size, before.size_bytes + tensor.nbytes)
        return tensor

    map_tensors(model, count)
    return dict(sorted(found.items(), key=lambda entry: -entry[1].size_bytes))


@dataclass(frozen=True)
class Inspection:
    summary: Summary
    producer: str
    ir_version: int
    opsets: dict[str, int]  # By domain.
    inputs: list[Tensor]
    outputs: list[Tensor]
    weights: dict[str, Stored]  # By element type.
    metadata: dict[str, str]
    doc_string: str
    findings: dict[str, list[Finding]]  # By target: what it would reject, get wrong or run slowly.
    work: Workload

    @classmethod
    def of(
        cls, title: str, model: ir.Model, sample_shapes: Mapping[str, tuple[int, ...]], targets: Sequence[Target] = ()
    ) -> "Inspection":
        """The model is of no use afterwards."""
        return cls(
            Summary.of(title, model, stored_size(model)),
            f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
            model.ir_version,
            {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
            list(map(Tensor.of, required_inputs(model))),
            list(map(Tensor.of, model.graph.outputs)),
            _weights_by_type(model),
            dict(model.metadata_props),
            model.doc_string or "",
            {target.name: target.rules.findings(model) for target in targets},
            workload(model, sample_shapes),  # Last, since it changes the model.
        )

    @property
    def parameters(self) -> int:
        return sum(stored.parameters for stored in self.weights.values())


def _rows_by_key(columns: Sequence[Mapping[str, object]]) -> list[Row]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(column.get(key, "") for column in columns)] for key in keys]


def _totals(found: Inspection) -> dict[str, object]:
    return {
        "multiply-adds": ("at least " if found.work.uncounted else "") + magnitude(found.work.multiply_adds),
        "parameters": magnitude(found.parameters),
        **{
            f"  {kind}": f"{magnitude(stored.parameters)} in {byte_size(stored.size_bytes)}"
            for kind, stored in found.weights.items()
        },
    }


def _other_opsets(found: Inspection) -> dict[str, object]:
    return {f"opset {domain}": version for domain, version in found.opsets.items() if domain != "ai.onnx"}


def _layer_row(layer: LayerWork, work: Workload) -> Row:
    count = layer.multiply_adds
    share = f"{count / work.multiply_adds:.1%}" if count else ""
    counted = "?" if count is None else magnitude(count)
    return [brief(layer.name), layer.op, counted, share, byte_size(layer.weight_bytes)]


def _details(found: Inspection) -> Iterator[str]:
    work = found.work
    if work.heaviest:
        headings = [f"heaviest layers of {found.summary.title}", "operator", "multiply-adds", "share", "weights"]
        yield table(headings, [_layer_row(layer, work) for layer in work.heaviest], right=(2, 3, 4))
    notes = [("producer", found.producer), ("doc string", found.doc_string)]
    notes = [*(note for note in notes if note[1]), *found.metadata.items()]
    if notes:
        rows = [[key, text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."] for key, text in notes]
        yield table([f"metadata of {found.summary.title}", ""], rows)


def _findings(found: Inspection) -> Iterator[str]:
    for target, findings in found.findings.items():
        title = f"{found.summary.title} on {target}"
        rows = [[each.subject, each.nodes or "", each.effect, each.reason] for each in findings]
        yield table([title, "nodes", "effect", "why"], rows, right=(1,)) if rows else f"{title}: no rule objects"


def _assumptions(found: Inspection) -> dict[str, object]:
    declared = {tensor.name: tensor.shape for tensor in found.inputs}
    sized = {name: shape for name, shape in found.work.input_shapes.items() if list(shape) != declared.get(name)}
    rows: dict[str, object] = {f"counted with {name}": ",".join(map(str, shape)) for name, shape in sized.items()}
    return rows | ({"layers of unknown size": found.work.uncounted} if found.work.uncounted else {})


def inspection_text(inspections: Sequence[Inspection]) -> str:
    more = [row for part in (_totals, _assumptions, _other_opsets) for row in _rows_by_key([*map(part, inspections)])]
    overview = side_by_side([found.summary for found in inspections], more)
    return "\n\n".join([overview, *(text for found in inspections for text in (*_details(found), *_findings(found)))])


def _inspection_dict(found: Inspection) -> dict[str, Any]:
    return {
        "model": found.summary.title,
        "size_bytes": found.summary.size,
        **picked(found, "producer ir_version opsets inputs outputs parameters weights metadata doc_string"),
        "operators": dict(found.summary.operators.most_common()),
        **asdict(found.work),
        "targets": found.findings,
    }


def inspection_json(inspections: Sequence[Inspection]) -> str:
    return versioned_json({"format_version": 1, "models": list(map(_inspection_dict, inspections))})
