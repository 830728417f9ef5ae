"""Running the original on many samples to learn a little of each: what it costs, what it shows, how far it reaches."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import answer
from onnxhone.measure.roles import Role
from onnxhone.model.arithmetic import steps
from onnxhone.model.builder import Builder, Names, expose
from onnxhone.model.graph import all_nodes, weight_bytes
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes.inference import infer_shapes, inferred
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Extent, Feed, Run, Sample, with_input_shapes
from onnxhone.samples.rare import Traits
from onnxhone.targets.ort import OnnxRuntime, Session

_STEPS_A_WEIGHT_BYTE = 2  # Reading a weight takes time, however few rows it meets.
_STEPS_AN_INPUT_BYTE = 500  # Decoding a sample, and keeping it on disk.


def work_of(model: ir.Model, feed: Feed) -> int:
    """About how many multiply-adds a sample is worth. Counted, not timed, so that draws repeat."""
    sized = with_input_shapes(model, feed)
    inference = inferred(sized)
    work = _STEPS_A_WEIGHT_BYTE * weight_bytes(model.graph) + _STEPS_AN_INPUT_BYTE * sum(
        a.nbytes for a in feed.values()
    )
    for node in all_nodes(sized.graph):
        with suppress(Unproven):
            work += steps(node, inference.sizes)
    return work + 1


def traits_of(run: Run, samples: Sequence[Sample], roles: Sequence[Role]) -> list[Traits]:
    by_class = [role for role in roles if role.reading.flips_are_rare or role.reading.classes]
    by_value = [role for role in roles if role.task == "tensor" and role.where is not None]

    def digest(index: int, outputs: list[Array]) -> Traits:
        parts = [role.compare(outputs, outputs, samples[index].read).parts for role in by_class]
        values = {role.label: role.answer(outputs) for role in by_value}
        return Traits(
            {label: Extent.of(array) for label, array in values.items() if array.size and array.dtype.kind == "f"},
            [(at, key) for at, found in enumerate(parts) if found is not None for key in found.keys.tolist()],
        )

    return list(progress.track(answer(run, samples, {}, digest), "Looking for rare samples", len(samples)))


class Reach(NamedTuple):
    node: str
    sample: float  # The largest magnitude in the node's result,
    usual: float  # and the largest on the other samples.


def reaches(model: ir.Model, ort: OnnxRuntime, sample: Sample, others: Sequence[Sample]) -> list[Reach]:
    """For each float tensor of the model, in its order."""
    probe = model.clone()
    infer_shapes(probe)
    graph = probe.graph
    results = [(node.name or "", value) for node in graph for value in node.outputs if value.name]
    results = [(name, value) for name, value in results if value.type == ir.TensorType(ir.DataType.FLOAT)]
    build = Builder(graph, Names(graph))
    largest = [build.op("ReduceMax", build.op("Abs", value), keepdims=0) for _, value in results]
    names, session = expose(graph, build.names, largest), Session(probe, ort, threads=1)
    rows = np.nan_to_num(list(in_parallel(lambda each: session.run(each.read(), names), [sample, *others])), posinf=0)
    usual = rows[1:].max(0, initial=0)
    return [Reach(name, float(own), float(most)) for (name, _), own, most in zip(results, rows[0], usual, strict=True)]
