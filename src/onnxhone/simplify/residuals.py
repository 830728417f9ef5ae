"""Keeping simplified shapes from inviting a fusion that is slower than what it fuses.

Once ONNX Runtime can tell that both operands of an Add before a normalization have one shape, it makes the two a
SkipLayerNormalization, which takes three times as long on a CPU. Where the source kept it from telling, one operand's
dynamic axes get names of their own. The nodes stay as they are, for every other runtime.
"""

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, constant_tensor, is_op

_NORMALIZING = ("LayerNormalization", "RMSNormalization", "ReduceMean", "Pow")
_MARK = "_residual"


def is_normalized_sum(node: ir.Node) -> bool:
    is_sum = is_op(node, "Add") and all(constant_tensor(value) is None for value in node.inputs)
    return is_sum and any(is_op(reader, *_NORMALIZING) for reader in node.outputs[0].consumers())


def declared_shapes(graph: ir.Graph) -> dict[ir.Node, list[str | None]]:
    """Of the operands of each normalized sum, as the source has them."""
    return {
        node: [None if value is None or value.shape is None else str(value.shape) for value in node.inputs]
        for node in filter(is_normalized_sum, all_nodes(graph))
    }


def keep_apart(declared: dict[ir.Node, list[str | None]], shapes_were_computed: bool) -> None:
    """A runtime infers undeclared shapes itself, unless Reshape targets were computed."""
    for node, shapes in declared.items():
        hidden = shapes_were_computed if None in shapes else any(_MARK in str(shape) for shape in shapes)
        operands = [
            value for value in node.inputs if value is not None and value.producer() and not value.is_graph_output()
        ]
        branch = next((value for value in operands if len(value.consumers()) == 1), None)
        if hidden and branch is not None and branch.shape is not None:
            dims = (dim if isinstance(dim, int) or dim.value is None else f"{dim.value}{_MARK}" for dim in branch.shape)
            branch.shape = ir.Shape(dims)
