"""Leaving out unread positions and padding must change no answer, whatever the mask."""

import numpy as np
import onnx
import pytest
from attending import (
    MASKINGS,
    WIDTH,
    Transformer,
    cached_decoder,
    classifier,
    padded_batches,
    steps,
    tagger,
    two_towers,
)
from graphs import operators, session

from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.simplify import simplify, simplify_checked
from onnxhone.simplify.driver import MASKED_OUTPUTS, PADDING, UNREAD_POSITIONS
from onnxhone.simplify.tokens import packing

ROTARY = "fuse_rotary_embedding"


def rewritten(model, *also):
    graph = load(model)
    stats = simplify(graph, also=also)
    result = to_proto(graph)
    onnx.checker.check_model(result, full_check=True)
    assert (list(result.graph.input), list(result.graph.output)) == (list(model.graph.input), list(model.graph.output))
    assert not simplify(load(result), also=also).rewrites
    return result, stats


def assert_same(model, result, feeds, only_real=False, tolerance=2e-5):
    original, other = session(model), session(result)
    for feed in feeds:
        where = feed["attention_mask"] != 0 if only_real else ...
        for expected, got in zip(original.run(None, feed), other.run(None, feed), strict=True):
            assert got.shape == expected.shape
            np.testing.assert_allclose(got[where], expected[where], atol=tolerance, rtol=tolerance)


def rows_multiplied(model, feed):
    """How many tokens each product with a weight is given."""
    probe, weights = onnx.ModelProto(), {weight.name for weight in model.graph.initializer}
    probe.CopyFrom(model)
    names = [node.output[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return [array[..., 0].size for array in session(probe).run(names, feed)]


def feed_of(*rows):
    return {"input_ids": np.arange(np.size(rows)).reshape(np.shape(rows)), "attention_mask": np.array(rows)}


@pytest.mark.parametrize("pooling", ["first", "third", "last"])
@pytest.mark.parametrize("masking", ["lowest", "causal"])
def test_the_last_block_runs_on_the_position_that_is_read(pooling, masking):
    model = classifier(pooling, masking=masking)
    result, stats = rewritten(model)
    assert stats.rewrites[UNREAD_POSITIONS] and "NonZero" not in operators(result.graph)
    assert_same(model, result, padded_batches())
    assert rows_multiplied(result, feed_of([1] * 5, [1] * 5))[-2:] == [2, 2]


def test_of_the_last_block_only_keys_and_values_need_every_token():
    rows = rows_multiplied(rewritten(classifier())[0], feed_of([1] * 5, [1] * 5))
    assert sorted(rows) == [2] * 4 + [10] * 8


@pytest.mark.parametrize(
    ("masking", "pooling", "opset"),
    [(masking, "first", 17) for masking in MASKINGS]
    + [("lowest", pooling, 18) for pooling in ("third", "last", "masked sum", "masked max")]
    + [("ten thousand", "masked sum", 11), ("where", "first", 11)],
)
def test_padding_is_skipped_where_no_output_depends_on_it(masking, pooling, opset):
    model = classifier(pooling, opset, masking=masking)
    result, stats = rewritten(model, PADDING)
    assert stats.rewrites[PADDING] == 1 and not stats.outputs_hold_padding
    # Beside 10000, a score keeps three decimals.
    assert_same(model, result, padded_batches(20), tolerance=3e-3 if masking == "ten thousand" else 2e-5)
    assert max(rows_multiplied(result, feed_of([1, 1, 1, 1, 0, 1], [1, 1, 1, 1, 0, 1]))) == 10


@pytest.mark.parametrize(
    ("row", "tokens"), [([1, 1, 0, 0], 2), ([0, 0, 1, 1], 3), ([1, 0, 1, 0], 2), ([0, 0, 0, 0], 4)]
)
def test_a_masked_token_is_computed_only_if_it_is_read(row, tokens):
    assert max(rows_multiplied(rewritten(classifier(), PADDING)[0], feed_of(row))) == tokens


@pytest.mark.parametrize("shape", [(1, 9), (3, 9), (None, None)])
def test_fixed_and_nameless_axes(shape):
    model = classifier(shape=shape)
    result, stats = rewritten(model, PADDING)
    assert stats.rewrites[PADDING]
    assert_same(model, result, padded_batches(shape=shape if all(shape) else None))


def test_one_mask_may_serve_the_whole_batch():
    feeds = [feed | {"attention_mask": feed["attention_mask"][:1]} for feed in padded_batches()]
    assert_same(classifier(), rewritten(classifier(), PADDING)[0], feeds)


def test_a_later_input_may_widen_the_batch():
    model = classifier("masked sum", between=lambda net, x: net.op("Add", x, net.input("style", ["styles", 1, WIDTH])))
    style = np.random.default_rng(0).standard_normal((3, 1, WIDTH), np.float32)
    assert_same(model, rewritten(model, PADDING)[0], (feed | {"style": style} for feed in padded_batches(shape=(1, 6))))


def test_each_tower_has_its_own_tokens():
    result, stats = rewritten(two_towers(), PADDING)
    queries, passages = padded_batches(shape=(3, 4), prefix="query_"), padded_batches(12, 1, (3, 9), "passage_")
    assert stats.rewrites[PADDING] == 2
    assert_same(two_towers(), result, map(dict.__or__, queries, passages))


def test_what_is_not_a_number_stays_in_its_row():
    model = classifier("masked sum")
    table = np.array(onnx.numpy_helper.to_array(model.graph.initializer[0]))
    table[1] = np.nan
    model.graph.initializer[0].raw_data = table.tobytes()
    (logits,) = session(rewritten(model, PADDING)[0]).run(None, feed_of([1, 1, 1], [0, 1, 1]))
    assert np.isnan(logits).all(1).tolist() == [True, False]


@pytest.mark.parametrize("masking", MASKINGS)
def test_outputs_at_masked_tokens_are_given_up_only_on_request(masking):
    model = tagger(masking=masking)
    stats = rewritten(model, PADDING)[1]
    assert stats.outputs_hold_padding and PADDING not in stats.rewrites
    result, stats = rewritten(model, PADDING, MASKED_OUTPUTS)
    assert stats.rewrites[MASKED_OUTPUTS] and not stats.outputs_hold_padding
    assert_same(model, result, padded_batches(), only_real=True, tolerance=3e-3 if masking == "ten thousand" else 2e-5)
    (logits,) = session(result).run(None, feed := feed_of([1, 1, 0, 1], [1, 1, 1, 0]))
    assert (logits.any(2) == feed["attention_mask"]).all() and set(rows_multiplied(result, feed)) == {6}


def test_a_mask_that_only_dampens_hides_nothing():
    model = classifier(masking="soft")
    assert_same(model, rewritten(model, PADDING)[0], padded_batches())


def _convolved(net, x):
    x = net.op("Conv", net.op("Transpose", x, perm=[0, 2, 1]), net.random(WIDTH, WIDTH, 3, scale=0.1), pads=[1, 1])
    return net.op("Transpose", x, perm=[0, 2, 1])


@pytest.mark.parametrize(
    "between",
    [
        _convolved,
        lambda net, x: net.op("CumSum", x, np.int64(1)),
        lambda net, x: net.op("Softmax", x, axis=1),
        lambda net, x: net.op("Sub", x, net.along("ReduceMean", x, [1])),
        lambda net, x: net.op("Sub", x, net.along("ReduceMean", x, [0])),
        lambda net, x: net.op("Slice", x, *np.array([[-1], [-(2**62)], [1], [-1]])),
        lambda net, x: net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1]), net.op("Shape", x)),
    ],
)
def test_layers_before_a_node_that_mixes_tokens_see_them_all(between):
    model = classifier("masked sum", between=between)
    result = rewritten(model, PADDING, MASKED_OUTPUTS)[0]
    assert_same(model, result, padded_batches())
    assert rows_multiplied(result, feed_of([1, 1, 0, 0], [1, 0, 0, 0]))[3:6] == [8] * 3


def _with_a_branch():
    model = classifier()
    body = onnx.parser.parse_graph("g () => (float[?,3] picked) { picked = Identity(logits) }")
    model.graph.input.append(onnx.helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    model.graph.node.append(onnx.helper.make_node("If", ["flag"], ["y"], then_branch=body, else_branch=body))
    model.graph.output[0].name = "y"
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: classifier("mean"),
        lambda: classifier(masking="by query"),
        lambda: classifier(masking="smoothed"),
        lambda: classifier(masking="doubled"),
        _with_a_branch,
        cached_decoder,
    ],
)
def test_padding_is_kept_where_it_may_be_read(make):
    assert not rewritten(make(), PADDING, MASKED_OUTPUTS)[1].rewrites.keys() & {PADDING, MASKED_OUTPUTS}


def test_an_output_with_masked_tokens_does_not_excuse_one_that_pools_them():
    net = Transformer()
    net.along("ReduceMean", net.op("Identity", net.encode()[0], name="hidden"), [1], keepdims=0, name="pooled")
    stats = rewritten(net.model(hidden=["batch", "tokens", WIDTH], pooled=["batch", WIDTH]), PADDING, MASKED_OUTPUTS)[1]
    assert not stats.rewrites.keys() & {PADDING, MASKED_OUTPUTS}


@pytest.mark.parametrize(
    ("model", "step"), [(classifier(masking="soft"), PADDING), (tagger(masking="soft"), MASKED_OUTPUTS)]
)
def test_the_check_pads_its_inputs(monkeypatch, model, step):
    assert not simplify_checked(load(model), also=[PADDING, step])[1].left_out
    monkeypatch.setattr(packing, "_HIDDEN", -1)
    assert simplify_checked(load(model), also=[PADDING, step])[1].left_out == (step,)


def test_the_check_allows_for_zeros_at_masked_tokens():
    stats = simplify_checked(load(tagger()), also=[PADDING, MASKED_OUTPUTS])[1]
    assert stats.checked and stats.rewrites[MASKED_OUTPUTS]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_decoder_keeps_its_answers_at_any_mask_positions_and_past(groups):
    model = cached_decoder(groups)
    result, stats = rewritten(model, ROTARY)
    assert [stats.rewrites[name] for name in (ROTARY, "group_queries", "scale_queries_only")] == [2, 2, 1]
    feeds = list(steps(groups=groups))
    feeds += [feed | {"position_ids": feed["position_ids"][:1, :1]} for feed in feeds[:6]]
    assert_same(model, result, feeds)


def test_unasked_only_standard_operators_are_written():
    result, stats = rewritten(cached_decoder())
    assert stats.rewrites["group_queries"] and not any(node.domain for node in result.graph.node)
    assert_same(cached_decoder(), result, steps())
