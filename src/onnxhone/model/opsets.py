"""Raising a model's opset, with the IR version that it needs and its interface unchanged."""

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.builder import make_names_unique
from onnxhone.model.graph import all_nodes, all_values, name_of, origins, set_origins
from onnxhone.model.io.skeleton import from_skeleton, to_skeleton, weight_files
from onnxhone.model.legacy import legacy_nodes, modernize
from onnxhone.model.shapes.fallback import schema_of
from onnxhone.model.shapes.inference import OLDEST_OPSET

_HIDDEN = "onnxhone.hidden"


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def inline_functions(model: ir.Model) -> None:
    """Replace calls to local functions by their bodies. Those written for another opset stay."""
    if not model.functions:
        return
    from onnx_ir.passes.common import InlinePass

    def fits(function: ir.Function) -> bool:
        return all(
            model.opset_imports.get(domain, version) == version for domain, version in function.opset_imports.items()
        )

    InlinePass(criteria=fits)(model)
    make_names_unique(model.graph)


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    """The model at `opset`: itself if it is there already, else a converted copy."""
    if opset_of(model) == opset:
        return model
    model = model.clone()
    inline_functions(model)  # The converter would drop them.
    failure = f"cannot convert the model from opset {opset_of(model)} to {opset}"
    remedy = f"export it at opset {opset}"
    if model.functions:
        raise OnnxhoneError(f"{failure}: its local functions use other opsets", remedy)
    if not 1 <= opset <= onnx.defs.onnx_opset_version():
        raise OnnxhoneError(f"{failure}: there is no such opset", f"the latest is {onnx.defs.onnx_opset_version()}")
    if opset > OLDEST_OPSET and legacy_nodes(model):
        model = with_opset(model, max(opset_of(model), OLDEST_OPSET))
        modernize(model)
    _hide_unknown(model)
    try:
        proto = onnx.version_converter.convert_version(to_skeleton(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise OnnxhoneError(f"{failure}: {str(error).rsplit('failed: ', 1)[-1].strip()}", remedy) from None
    converted = from_skeleton(proto, weight_files(model))
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    converted.ir_version = max(model.ir_version, needed)
    _restore(converted, model)
    return converted


def _hide_unknown(model: ir.Model) -> None:
    """ONNX Runtime has operators of its own in the standard domain, which the converter would stop at."""
    for node in all_nodes(model.graph):
        if not node.domain and schema_of(node.op_type, "", opset_of(model)) is None:
            node.domain = _HIDDEN
            model.opset_imports[_HIDDEN] = 1


def _restore(converted: ir.Model, model: ir.Model) -> None:
    """Put back what the converter loses, or overwrites with what it inferred."""
    converted.doc_string = model.doc_string
    converted.metadata_props.update(model.metadata_props)
    converted.opset_imports.pop(_HIDDEN, None)
    make_names_unique(converted.graph)
    before = {name_of(value): value for value in all_values(model.graph)}
    for value in all_values(converted.graph):
        old = before.get(name_of(value))
        if value.const_value is None:
            value.shape = old.shape if old is not None else None
    for node in all_nodes(converted.graph):
        node.domain = "" if node.domain == _HIDDEN else node.domain
        old = before.get(name_of(node.outputs[0]))
        source = old.producer() if old is not None else None
        set_origins(node, frozenset() if source is None else origins(source))
