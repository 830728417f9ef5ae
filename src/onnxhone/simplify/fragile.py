"""The part of a graph in which even a change of rounding shows in the outputs.

A vocoder sums frequencies into a phase of many thousand radians, and takes angles of quotients of near-zeros. Both
turn the last digit of what they read into a different waveform, so the driver leaves that part alone.
"""

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, is_op, producer, upstream


def _reads_an_input(node: ir.Node) -> bool:
    return not is_op(node, "Shape") and any(value is not None and value.is_graph_input() for value in node.inputs)


def fragile_nodes(graph: ir.Graph) -> set[ir.Node]:
    """What leads to a phase that depends on the data. One that depends only on sizes is a position encoding."""
    nodes = list(all_nodes(graph))
    waves = (node for node in nodes if is_op(node, "Cos", "Sin"))
    phases = [node for node in upstream(waves, ["Shape"]) if is_op(node, "CumSum")]
    phases += [node for node in nodes if is_op(node, "Atan") and producer(node.inputs[0], "Div")]
    found = set(upstream(phases, ["Shape"]))
    return found if any(map(_reads_an_input, found)) else set()
