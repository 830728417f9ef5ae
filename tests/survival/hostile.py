"""Small files that ask for unbounded time or memory, or are damaged in ways that protobuf does not notice."""

import onnx
from graphs import parse
from onnx import helper

X = "(float[2] x) => (float[2] y)"
USE = "s = ReduceSum<keepdims=0>(big) y = Add(x, s)"


def huge_fill():
    return parse(X, f"big = ConstantOfShape(n) {USE}", "int64[3] n = {4096, 4096, 4096}")


def huge_input():
    return parse("(float[100000,100000,100] x) => (float y)", "y = ReduceSum<keepdims=0>(x)")


def huge_only_in_a_run():
    body = f"m = ReduceMax(x) a = Abs(m) b = Add(a, w) n = Cast<to=7>(b) big = ConstantOfShape(n) {USE}"
    return parse(X, body, "float[1] w = {1e11}")


def huge_window():
    return parse(X, f"big = HannWindow(n) {USE}", "int64 n = {100000000000}")


def doubling():
    steps = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))
    return parse(X, f"{steps} big = Identity(c40) {USE}", "float[2] c0")


def endless_loop():
    body = "b (int64 i, bool c, float[2] v) => (bool d, float[2] w) { d = Identity(c) w = Neg(v) }"
    return parse(X, f"y = Loop<body = {body}>(n, t, x)", "int64 n = {4000000000000000000}, bool t = {1}")


def costly_pool():
    pool = "MaxPool<kernel_shape=[2000,2000], pads=[1999,1999,1999,1999]>"
    return parse(X, f"p = {pool}(w) big = AveragePool<kernel_shape=[1000,1000]>(p) {USE}", "float[1,1,2,2] w")


def costly_einsum():
    return parse(X, f'big = Einsum<equation="a,b,c,d,e,a,b,c,d,e->">({", ".join("w" * 10)}) {USE}', "float[200] w")


def _calling(bodies):
    """Function i has the body i, in which `next` is the one after it."""
    model = parse(X, "y = local.f0(x)", more=', "local" : 1')
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    for index, body in enumerate(bodies):
        text = f"{header} f{index} (x) => (y) {{ {body.replace('next', f'local.f{index + 1}')} }}"
        model.functions.append(onnx.parser.parse_function(text))
    return model


def exploding_functions():
    return _calling(["a = next(x) b = next(a) c = next(b) y = next(c)"] * 20 + ["y = Neg(x)"])


def deep_functions():
    return _calling(["y = next(x)"] * 50 + ["y = Neg(x)"])


def recursive_function():
    return _calling(["y = next(x)", "y = local.f0(x)"])


def deep_branches():
    model = parse(X, "y = Neg(x)", "bool t = {1}")
    node = model.graph.node[0]
    for level in range(200):
        node.op_type, node.input[0] = "If", "t"
        branch = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        branch.output.add(name=f"y{level}")
        node = branch.node.add(op_type="Neg", input=["x"], output=[f"y{level}"])
    return model


def _with_weight(**fields):
    model = parse(X, "a = Mul(w, w) y = Add(x, a)")
    model.graph.initializer.add(name="w", **{"data_type": onnx.TensorProto.FLOAT, **fields})
    return model


def weight_without_its_bytes():
    return _with_weight(dims=[2**20, 2**20], raw_data=bytes(8))


def short_weight():
    return _with_weight(dims=[2], raw_data=bytes(4))


def short_typed_weight():
    return _with_weight(dims=[2], float_data=[1])


def negative_weight():
    return _with_weight(dims=[-2], raw_data=bytes(8))


def strings_without_their_bytes():
    return _with_weight(dims=[2**20, 2**20], data_type=onnx.TensorProto.STRING, string_data=[b"a"])


def unknown_element_type():
    return _with_weight(dims=[2], data_type=99, raw_data=bytes(8))


def huge_sparse_constant():
    model = parse(X, USE)
    parts = helper.make_tensor("v", 1, [1], [1]), helper.make_tensor("i", 7, [1], [0])
    sparse = helper.make_sparse_tensor(*parts, [2**20, 2**20])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["big"], sparse_value=sparse))
    return model


def node_without_inputs():
    model = parse(X, "y = Neg(x)")
    model.graph.node[0].op_type = "Conv"
    del model.graph.node[0].input[:]
    return model


def negative_offset():
    model = _with_weight(dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", "model.onnx"), ("offset", "-8")):
        model.graph.initializer[0].external_data.add(key=key, value=value)
    return model


def future_opset():
    model = parse(X, "y = Mul(x, w)", "float[2] w")
    model.opset_import[0].version = 99
    return model


def default_from_another_file():
    model = _calling(["c = Constant<value: tensor = @secret>() y = Add(x, c)"])
    default = model.functions[0].attribute_proto.add(name="secret", type=onnx.AttributeProto.TENSOR).t
    default.MergeFrom(onnx.TensorProto(dims=[2], data_type=default.FLOAT, data_location=default.EXTERNAL))
    default.external_data.add(key="location", value="../secret")
    return model
