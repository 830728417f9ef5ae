import numpy as np
import pytest
from samples.support import model_with

from onnxhone.samples.resized import padded_batch, second_size

TEXT = model_with("int64[batch,seq] input_ids, int64[batch,seq] attention_mask")


def tokens(*ids):
    return {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_sequence_is_shortened():
    np.testing.assert_equal(second_size(TEXT, tokens(1, 2, 3, 4, 5, 6)), tokens(1, 2, 3, 4))
    assert second_size(TEXT, tokens(1)) is None


def test_a_mask_still_covers_the_past():
    model = model_with("int64[B,S] input_ids, int64[B,T] attention_mask, float[B,2,P,4] past_0")
    feed = tokens(1, 2, 3) | {"attention_mask": np.ones((1, 9), np.int64), "past_0": counting(1, 2, 6, 4)}
    assert [array.shape for array in second_size(model, feed).values()] == [(1, 2), (1, 8), (1, 2, 6, 4)]


@pytest.mark.parametrize(
    ("dims", "sides", "expected"),
    [("N,3,H,W", (96, 320), (64, 256)), ("N,3,H,W", (48, 100), (48, 68)), ("1,3,96,W", (96, 96), (96, 64))],
)
def test_an_image_is_cropped_by_a_multiple_of_32(dims, sides, expected):
    x = counting(1, 3, *sides)
    found = second_size(model_with(f"float[{dims}] x"), {"x": x})["x"]
    np.testing.assert_array_equal(found, x[:, :, : expected[0], : expected[1]], strict=True)


def test_the_batch_is_not_a_second_size():
    assert second_size(model_with("float[N,4] x"), {"x": counting(6, 4)}) is None


def test_the_first_sequence_is_padded_even_if_it_is_the_longest():
    batch = padded_batch(TEXT, [tokens(7, 8), tokens(9)])
    assert batch["input_ids"].tolist() == [[7, 8, 0, 0, 0, 0], [9, 0, 0, 0, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]]


def test_state_is_stacked_on_its_own_batch_axis_and_constants_are_shared():
    model = model_with("float[N,2] x, float[2,N,3] h, int64 rate")
    feeds = [{"x": counting(1, 2) + n, "h": counting(2, 1, 3), "rate": np.array(8)} for n in (0, 5)]
    batch = padded_batch(model, feeds)
    assert (batch["x"].tolist(), batch["h"].shape, batch["rate"]) == ([[0, 1], [5, 6]], (2, 2, 3), 8)


@pytest.mark.parametrize(("dims", "widths"), [("1,W", (2, 2)), ("tokens,2", (2, 2)), ("N,W", (2, 3)), ("N,W", ())])
def test_what_cannot_be_stacked(dims, widths):
    assert padded_batch(model_with(f"float[{dims}] x"), [{"x": counting(1, width)} for width in widths]) is None


def test_a_left_padded_sample_keeps_its_tokens_at_the_second_size():
    model = model_with("int64[N,S] input_ids, int64[N,S] attention_mask")
    ids = np.int64([[0, 0, 0, 0, 7, 8]])
    smaller = second_size(model, {"input_ids": ids, "attention_mask": np.sign(ids)})
    assert smaller["input_ids"].tolist() == [[0, 0, 7, 8]]
