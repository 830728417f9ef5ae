"""Small seeded transformers, in the forms that exporters give them, and padded batches for them."""

import numpy as np
import onnx
from networks import Net

WIDTH, HEADS, VOCABULARY = 32, 4, 50
LOWEST = np.finfo(np.float32).min
FLOAT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL
MASKINGS = ("lowest", "ten thousand", "where", "guarded", "causal", "window")


class Transformer(Net):
    def along(self, op_type, x, axes, **attributes):
        as_input = self.opset >= (13 if op_type in ("Unsqueeze", "Squeeze", "ReduceSum") else 18)
        return (
            self.op(op_type, x, np.array(axes), **attributes)
            if as_input
            else self.op(op_type, x, axes=axes, **attributes)
        )

    def norm(self, x):
        scale, bias = 1 + self.random(WIDTH, scale=0.1), self.random(WIDTH, scale=0.1)
        centred = self.op("Sub", x, self.along("ReduceMean", x, [-1]))
        variance = self.along("ReduceMean", self.op("Pow", centred, np.float32(2)), [-1])
        x = self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, np.float32(1e-5))))
        return self.op("Add", self.op("Mul", x, scale), bias)

    def heads(self, x, heads=HEADS):
        x = self.op("Reshape", self.linear(x, WIDTH, heads * WIDTH // HEADS), np.array([0, 0, heads, WIDTH // HEADS]))
        return self.op("Transpose", x, perm=[0, 2, 1, 3])

    def places(self, mask):
        length = self.op("Gather", self.op("Shape", mask), np.int64(1))
        return self.op("Range", np.int64(0), length, np.int64(1))

    def weigher(self, mask, masking):
        """From scores to the weights of attention."""
        wide = self.along("Unsqueeze", mask, [1, 2])
        seen = self.op("Cast", wide, to=BOOL)
        if masking in ("causal", "window"):
            places = self.places(mask)
            gap = self.op("Sub", self.along("Unsqueeze", places, [1]), places)
            gap = self.op("Abs", gap) if masking == "window" else self.op("Neg", gap)
            seen = self.op("And", seen, self.op("Less", gap, np.int64(1 + (masking == "window"))))
        if masking == "where":
            return lambda scores: self.op("Softmax", self.op("Where", seen, scores, LOWEST), axis=3)
        fill = {"ten thousand": -1e4, "guarded": -np.inf, "soft": -3}.get(masking, LOWEST)
        bias = self.op("Where", seen, np.float32(0), np.float32(fill))

        def weigh(scores):
            if masking == "doubled":  # A second mask, which the first outweighs.
                scores = self.op("Mul", self.op("Where", seen, LOWEST, scores), np.float32(0.5))
            weights = self.op("Softmax", self.op("Add", scores, bias), axis=2 if masking == "by query" else 3)
            if masking == "smoothed":
                return self.op("Add", weights, np.float32(0.1))
            return (
                self.op("Where", self.op("IsNaN", weights), np.float32(0), weights) if masking == "guarded" else weights
            )

        return weigh

    def attend(self, x, queries, keys, values, weigh):
        keys = self.op("Transpose", keys, perm=[0, 1, 3, 2])
        scores = self.op("MatMul", *(self.op("Mul", each, np.float32(0.6)) for each in (queries, keys)))
        mixed = self.op("Transpose", self.op("MatMul", weigh(scores), values), perm=[0, 2, 1, 3])
        mixed = self.op("Reshape", mixed, self.op("Shape", x))
        x = self.norm(self.op("Add", self.linear(mixed, WIDTH, WIDTH), x))
        hidden = self.op("Tanh", self.linear(x, WIDTH, 4 * WIDTH))
        return self.norm(self.op("Add", self.linear(hidden, 4 * WIDTH, WIDTH), x))

    def encode(self, masking="lowest", shape=("batch", "tokens"), prefix="", between=lambda net, x: x):
        ids, mask = (self.input(prefix + name, shape, np.int64) for name in ("input_ids", "attention_mask"))
        x = self.op("Gather", self.random(VOCABULARY, WIDTH), ids)
        x = self.op("Add", x, self.op("Gather", self.random(2000, WIDTH), self.places(ids)))
        weigh = self.weigher(mask, masking)
        x = between(self, self.attend(x, self.heads(x), self.heads(x), self.heads(x), weigh))
        return self.attend(x, self.heads(x), self.heads(x), self.heads(x), weigh), mask

    def gate(self, mask):
        return self.op("Cast", self.along("Unsqueeze", mask, [2]), to=FLOAT)


POOLINGS = {
    "first": lambda net, x, mask: net.op("Gather", x, np.int64(0), axis=1),
    "third": lambda net, x, mask: net.op("Gather", x, np.int64(2), axis=1),
    "last": lambda net, x, mask: net.along("Squeeze", net.op("Slice", x, *np.array([[-1], [2**63 - 1], [1]])), [1]),
    "masked sum": lambda net, x, mask: net.along(
        "ReduceSum", net.op("Mul", x, net.op("Expand", net.gate(mask), net.op("Shape", x))), [1], keepdims=0
    ),
    "masked max": lambda net, x, mask: net.along(
        "ReduceMax", net.op("Where", net.op("Equal", net.gate(mask), np.float32(0)), np.float32(-9), x), [1], keepdims=0
    ),
    "mean": lambda net, x, mask: net.along("ReduceMean", x, [1], keepdims=0),
}


def classifier(pooling="first", opset=17, **how):
    net = Transformer(opset=opset)
    net.linear(POOLINGS[pooling](net, *net.encode(**how)), WIDTH, 3, name="logits")
    return net.model(logits=[how.get("shape", ["batch"])[0], 3])


def tagger(opset=17, **how):
    net = Transformer(opset=opset)
    net.linear(net.encode(**how)[0], WIDTH, 5, name="logits")
    return net.model(logits=[*how.get("shape", ("batch", "tokens")), 5])


def two_towers():
    """Their axes share names, and yet not sizes."""
    net = Transformer()
    pooled = (POOLINGS["first"](net, *net.encode(prefix=prefix)) for prefix in ("query_", "passage_"))
    net.op("Mul", *pooled, name="match")
    return net.model(match=["batch", WIDTH])


def cached_decoder(groups=2):
    """With rotary positions, heads that share their keys, and a cache."""
    net, size = Transformer(), WIDTH // HEADS
    ids = net.input("input_ids", ["batch", "tokens"], np.int64)
    positions = net.input("position_ids", ["rows", "columns"], np.int64)
    mask = net.input("attention_mask", ["batch", "total"], np.int64)
    x = net.op("Gather", net.random(VOCABULARY, WIDTH), ids)
    angles = net.op("Mul", net.op("Cast", net.along("Unsqueeze", positions, [2]), to=FLOAT), net.random(size // 2))
    angles = net.op("Concat", angles, angles, axis=-1)
    cos, sin = (net.along("Unsqueeze", net.op(wave, angles), [1]) for wave in ("Cos", "Sin"))

    def rotated(y):
        low, high = (net.op("Slice", y, *np.array([[start], [start + size // 2], [3]])) for start in (0, size // 2))
        return net.op(
            "Add", net.op("Mul", y, cos), net.op("Mul", net.op("Concat", net.op("Neg", high), low, axis=-1), sin)
        )

    def cached(y, kind):
        past = net.input(f"past_key_values.0.{kind}", ["batch", groups, "past", size])
        y = net.op("Concat", past, y, axis=2, name=f"present.0.{kind}")
        y = net.op("Expand", net.along("Unsqueeze", y, [2]), np.array([1, 1, HEADS // groups, 1, 1]))
        return net.op("Reshape", y, np.array([0, HEADS, -1, size]))

    keys, values = cached(rotated(net.heads(x, groups)), "key"), cached(net.heads(x, groups), "value")
    x = net.attend(x, rotated(net.heads(x)), keys, values, net.weigher(mask, "guarded"))
    net.linear(x, WIDTH, VOCABULARY, name="logits")
    caches = {f"present.0.{kind}": ["batch", groups, "total", size] for kind in ("key", "value")}
    return net.model(logits=["batch", "tokens", VOCABULARY], **caches)


def upsampler():
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", ["n", 32, 8, 8]), 32, 64))
    x = net.op("Resize", x, "", np.float32([1, 1, 2, 2]), mode="linear")
    net.conv(x, 64, 32, kernel=1, name="y")
    return net.model(y=["n", 32, 16, 16])


def random_mask(rng, rows, length):
    """Each row is whole, padded on the right or the left, full of holes, or all padding."""
    places, counts = np.arange(length), rng.integers(1, length + 1, rows)
    kinds = [[places >= 0, places < n, places >= length - n, rng.random(length) < 0.5, places < 0] for n in counts]
    return np.array([each[rng.integers(5)] for each in kinds], np.int64)


def padded_batches(count=12, seed=0, shape=None, prefix=""):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rows, length = shape or (rng.integers(1, 6), rng.integers(3, 12))
        ids = rng.integers(0, VOCABULARY, (rows, length))
        yield {f"{prefix}input_ids": ids, f"{prefix}attention_mask": random_mask(rng, rows, length)}


def steps(count=24, groups=2):
    """Prompts and single tokens, with and without a past, at positions in no order."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        rows, length, past = rng.integers(1, 4), rng.choice([1, 2, 5]), rng.choice([0, 3, 8])
        feed = {name: rng.integers(0, VOCABULARY, (rows, length)) for name in ("input_ids", "position_ids")}
        for kind in ("key", "value"):
            feed[f"past_key_values.0.{kind}"] = rng.standard_normal((rows, groups, past, WIDTH // HEADS), np.float32)
        yield feed | {"attention_mask": random_mask(rng, rows, past + length)}
