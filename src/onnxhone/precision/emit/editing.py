"""Graph edits that the forms share."""

import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.tensors import Array
from onnxhone.precision.graph.layers import Layer
from onnxhone.simplify.edits import redirect, remove_dead_nodes, remove_unread_initializers


def set_operand(node: ir.Node, slot: int, value: ir.Value) -> None:
    if slot >= len(node.inputs):
        node.resize_inputs(slot + 1)
    node.replace_input_with(slot, value)


def set_bias(layer: Layer, bias: Array | ir.Value, build: Builder) -> None:
    assert layer.bias_slot is not None
    layer.node.attributes.pop("beta", None)
    set_operand(
        *layer.bias_slot, bias if isinstance(bias, ir.Value) else build.constant(bias.astype("float32"), "bias")
    )


def take_over(old: ir.Value, new: ir.Value, names: Names) -> None:
    """Give the new value the old one's readers, name, type and shape."""
    new.type, new.shape = old.type, old.shape
    redirect(old, new, names, is_new=True)


def prune(root: ir.Graph) -> None:
    remove_dead_nodes(root)
    remove_unread_initializers(root)
