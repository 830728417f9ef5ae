"""`slim`: lossless simplification, with onnxslim's keywords."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import Texts, listed
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.contract import freeze_weight_inputs
from onnxhone.model.graph import name_of, required_inputs
from onnxhone.model.io.load import Source, load, was_sparse
from onnxhone.model.io.save import Draft, save_text, stored_size, to_proto
from onnxhone.model.opsets import with_opset
from onnxhone.model.shape_specs import ShapeSpecs, parse_shape, parse_shapes, split_spec
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import Array
from onnxhone.pipeline.outputs.clearing import make_way
from onnxhone.pipeline.outputs.destination import refuse_destination
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.report.summary import Summary, node_listing, side_by_side
from onnxhone.report.tables import table
from onnxhone.samples.arrays.stored import only_array
from onnxhone.simplify import CheckFailed, Stats, simplify, simplify_checked
from onnxhone.simplify.skipping import resolve
from onnxhone.simplify.surgery import forget_shapes, reshape_and_cut
from onnxhone.targets.loading import load_fault
from onnxhone.targets.ort import OnnxRuntime

Destination = str | os.PathLike[str]
CheckInputs = Texts | Mapping[str, Array | Sequence[int] | str]

_FLOAT_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}


class Keywords(TypedDict, total=False):
    input_shapes: ShapeSpecs | None
    inputs: Texts | None
    outputs: Texts | None
    dtype: str | None
    opset: int | None
    no_shape_infer: bool
    skip_optimizations: Texts | None
    skip_fusion_patterns: Texts | None
    size_threshold: int | str | None
    save_as_external_data: bool
    model_check_inputs: CheckInputs | None
    inspect: bool
    dump_to_disk: bool
    verbose: bool


@dataclass(frozen=True)
class Slimmed:
    model: ir.Model
    stats: Stats
    before: Summary
    source: Source
    is_sparse: bool
    is_proven: bool  # Whether it ran as it is now.
    keeps_interface: bool

    def save(self, output: Destination, external_data: bool) -> int:
        """Returns the size in bytes."""
        if not self.is_proven and (fault := load_fault(self.model, lambda: load(self.source), OnnxRuntime())):
            raise CheckFailed(f"{output} was not written. {fault}", "try it without --dtype, --opset or new shapes")
        path, lossless = Path(output), self.is_proven and self.keeps_interface
        with Draft(path) as draft:
            draft.write(self.model, external_data, self.is_sparse)
            size = draft.size
            make_way(draft.path, path, self.source, Shelf(path.parent), verified=self.is_proven, lossless=lossless)
            draft.publish()
        return size


def _title(source: Source) -> str:
    return "model" if isinstance(source, onnx.ModelProto) else Path(source).name


def _check_inputs(specs: CheckInputs | None, model: ir.Model) -> tuple[dict[str, tuple[int, ...]], dict[str, Array]]:
    """The shapes and the arrays in `NAME:1,3,224,224` and `NAME:file.npy`."""
    inputs = {name_of(value): value for value in required_inputs(model)}

    def split(spec: str) -> tuple[str, str]:  # A path may hold a colon too.
        name = max((name for name in inputs if spec.startswith(f"{name}:")), key=len, default=None)
        return split_spec(spec) if name is None else (name, spec[len(name) + 1 :])

    shapes, arrays = {}, {}
    for name, given in specs.items() if isinstance(specs, Mapping) else map(split, listed(specs)):
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if isinstance(given, np.ndarray):
            arrays[name] = given
        elif isinstance(given, str) and given.endswith(".npy"):
            arrays[name] = only_array(Path(given))
        else:
            shapes[name] = parse_shape(name, given)
    return shapes, arrays


def _size_threshold(given: int | str | None) -> int | None:
    if given is not None and not str(given).isdecimal():
        raise OnnxhoneError(f"the size threshold {given!r} is not a number of bytes", "give a whole number")
    return int(given or 0) or None


def _reshape_interface(model: ir.Model, options: Keywords) -> bool:
    """Fix shapes and cut, as asked. Returns whether any shape was fixed."""
    shapes = parse_shapes(options.get("input_shapes"), partial=True)
    reshape_and_cut(model, shapes, listed(options.get("inputs")), listed(options.get("outputs")))
    return bool(shapes)


def _retyped(model: ir.Model, dtype: ir.DataType) -> ir.Model:
    """Inputs and outputs included, with no samples to go by."""
    from onnxhone.precision import planner, retype
    from onnxhone.precision.planning import Request
    from onnxhone.precision.variants import VARIANTS

    model = retype.widened(model) if retype.needs_widening(model) else model.clone()
    if dtype == ir.DataType.FLOAT16:
        model = planner.quantize(model, Request(VARIANTS["fp16"])).model
    retype.convert_interface(model, dtype)
    return model


def _dump(model: ir.Model, title: str) -> None:
    path = Path(f"{title}_model_info.csv")
    save_text(node_listing(model), path)
    progress.say(f"wrote {path}")


def slim_model(source: Source, output: Destination | None, model_check: bool, options: Keywords) -> Slimmed:
    """The simplified model, with its weights still on disk. `output` is only looked at."""
    skip = resolve([*listed(options.get("skip_optimizations")), *listed(options.get("skip_fusion_patterns"))])
    threshold, dtype, opset = _size_threshold(options.get("size_threshold")), options.get("dtype"), options.get("opset")
    if dtype and dtype not in _FLOAT_TYPES:
        raise unknown_name("dtype", dtype, _FLOAT_TYPES)
    model = load(source)
    if output is not None:
        refuse_destination(Path(output), source, model)
    before, is_sparse = Summary.of(_title(source), model, stored_size(model)), was_sparse(model)
    if frozen := freeze_weight_inputs(model):
        progress.say(f"{frozen} weights were listed as inputs, and are now constants")
    fixed = _reshape_interface(model, options)
    if dtype == "fp32":  # First, so that the casts it leaves behind are simplified away.
        model = _retyped(model, _FLOAT_TYPES[dtype])
    shapes, arrays = _check_inputs(options.get("model_check_inputs"), model)
    common: dict[str, Any] = {"skip": skip, "size_threshold": threshold, "fixed_shapes": fixed}
    if model_check:
        model, stats = simplify_checked(model, opset=opset, sample_shapes=shapes, sample_arrays=arrays, **common)
    else:
        model = model if opset is None else with_opset(model, opset)
        stats = simplify(model, **common)
    if dtype == "fp16":
        model = _retyped(model, _FLOAT_TYPES[dtype])
        infer_shapes(model)
    if options.get("dump_to_disk"):
        _dump(model, f"{Path(before.title).stem}.slim")
    if options.get("no_shape_infer"):
        forget_shapes(model)
    if options.get("verbose"):
        print(table(["rule", "applied"], stats.rewrites.most_common(), right=[1]), end="\n\n")
    keeps_interface = not (fixed or dtype or options.get("inputs") or options.get("outputs"))
    return Slimmed(model, stats, before, source, is_sparse, stats.checked and dtype != "fp16", keeps_interface)


def inspect_models(sources: Sequence[Source], dump_to_disk: bool = False) -> str:
    """The models side by side."""
    summaries = []
    for source in sources:
        model = load(source)
        summaries.append(Summary.of(_title(source), model, stored_size(model)))
        if dump_to_disk:
            infer_shapes(model)
            _dump(model, _title(source))
    return side_by_side(summaries)


@overload
def slim(
    model: Source, output_model: Destination | None = None, model_check: bool = True, **options: Unpack[Keywords]
) -> onnx.ModelProto: ...
@overload
def slim(
    model: list[Source], output_model: None = None, model_check: bool = True, **options: Unpack[Keywords]
) -> None: ...
def slim(
    model: Source | list[Source],
    output_model: Destination | None = None,
    model_check: bool = True,
    **options: Unpack[Keywords],
) -> onnx.ModelProto | None:
    """The model, simplified and with its weights in memory; also written to `output_model`, if that is given.

    The argument is not changed. A list of models is only printed side by side. docs/slim.md lists the keywords.
    """
    for keyword in options:
        if keyword not in Keywords.__annotations__:
            raise unknown_name("keyword", keyword, [*Keywords.__annotations__, "model_check", "output_model"])
    if isinstance(model, list):
        print(inspect_models(model, options.get("dump_to_disk", False)))
        return None
    if options.get("inspect"):
        print(inspect_models([model], options.get("dump_to_disk", False)))
        return to_proto(load(model))
    result = slim_model(model, output_model, model_check, options)
    proto = to_proto(result.model, result.is_sparse)  # Before the output, which may be the input, is replaced.
    if output_model is not None:
        result.save(output_model, options.get("save_as_external_data", False))
    return proto
