"""What `compare` found, for the terminal and as JSON."""

from collections.abc import Iterator
from typing import Any

from onnxhone.measure.layer_errors import LayerErrors
from onnxhone.pipeline.judging.comparison import CompareResult, Comparison
from onnxhone.report.as_json import measurement_dict
from onnxhone.report.figures import brief, byte_size, picked, printable, times, versioned_json
from onnxhone.report.generation import generation_lines
from onnxhone.report.tables import Row, table
from onnxhone.report.terminal import HEADINGS, agreement_text, load_text, measured_rows, original_time, unseen_lines

_LAYERS_LISTED = 10


def _error(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 or not share else "< 0.01%"


def _layers(found: LayerErrors) -> Iterator[str]:
    paired, culprit = (
        f"{len(found.layers)} of the original's {found.tensors} tensors were paired by name",
        found.culprit,
    )
    if culprit is None:
        yield f"{paired}{', and none differs by more than rounding' if found.layers else ''}."
        return
    worst = {culprit, *sorted(found.layers, key=lambda layer: -layer.lasting)[:_LAYERS_LISTED]}
    rows = [
        [brief(layer.tensor), layer.op, *map(_error, (layer.accumulated, layer.own, layer.lasting))]
        for layer in found.layers
        if layer in worst
    ]
    yield table(["tensor", "operator", "accumulated", "own", "lasting"], rows, right=(2, 3, 4))
    where = f"The error first grows at {culprit.tensor} ({culprit.op}){culprit.note and ': '}{culprit.note}"
    yield printable(f"{paired}.\n{where}.")


def _details(found: Comparison) -> Iterator[str]:
    heading = f"{found.model}: {found.verdict}"
    yield printable("\n  ".join([heading, *filter(None, (found.reason, str(found.labelled or ""), *found.notes))]))
    if lines := [line for each in found.measurements[:1] for line in generation_lines(each)]:
        yield printable("\n".join(lines))
    if outputs := found.measurements[0].outputs if found.measurements else ():
        rows = [[output.outputs, output.task, agreement_text(output.agreement)] for output in outputs]
        yield table(["output", "judged as", "agreement"], rows)
    yield from map(printable, unseen_lines(found.measurements))
    if found.errors:
        rows = [
            [error.output, _error(error.relative), "-" if error.largest is None else f"{error.largest:.3g}"]
            for error in found.errors
        ]
        yield table(["output", "relative error", "largest difference"], rows, right=(1, 2))
    if found.layers is not None:
        yield from _layers(found.layers)


def comparison_text(result: CompareResult) -> str:
    rows: list[Row] = [[result.model, byte_size(result.size_bytes), original_time(result.comparisons), times(1)]]
    rows += [row for found in result.comparisons for row in measured_rows(found.model, found)]
    runtimes = dict.fromkeys(each.runtime for found in result.comparisons for each in found.measurements)
    method = f"Measured on {' and '.join(runtimes)}, with {result.data or 'generated inputs'}."
    method += f"\n{load_text(result.load)}" if result.load else ""
    details = (text for found in result.comparisons for text in _details(found))
    return "\n\n".join([table(["model", *HEADINGS[1:]], rows), *details, *([printable(method)] if runtimes else [])])


def _layers_dict(found: LayerErrors) -> dict[str, Any]:
    culprit = found.culprit
    return {"culprit": culprit and culprit.tensor, "tensors": found.tensors, "paired": found.layers}


def _comparison_dict(found: Comparison) -> dict[str, Any]:
    return picked(found, "model verdict reason faults size_bytes size speedup agreement labelled notes errors") | {
        "measurements": list(map(measurement_dict, found.measurements)),
        "layers": found.layers and _layers_dict(found.layers),
    }


def comparison_json(result: CompareResult) -> str:
    head = picked(result, "model size_bytes min_agreement data samples load")
    return versioned_json(head | {"comparisons": list(map(_comparison_dict, result.comparisons))})
