import itertools
import tracemalloc

import numpy as np
import pytest
from samples.support import feeds, firsts, model_with, read

from onnxhone.errors import OnnxhoneError
from onnxhone.options import Options
from onnxhone.samples.feeds import Dataset, play
from onnxhone.samples.reader import source_files

X = "float[1,2] x"


def numbered(numbers):
    return [{"x": np.float32([[number, -1]])} for number in numbers]


def folder_of(path, numbers):
    path.mkdir(parents=True)
    for number, feed in zip(numbers, numbered(numbers), strict=True):
        np.savez(path / f"{number}.npz", **feed)
    return path


@pytest.mark.parametrize("data", [None, [], ()])
def test_no_data_gives_an_empty_dataset(data):
    assert read(X, data) == Dataset()


@pytest.mark.parametrize(("total", "held_out"), [(1, 0), (2, 1), (3, 1), (8, 2), (21, 5)])
def test_a_quarter_is_held_out(total, held_out):
    dataset = read(X, numbered(range(total)))
    assert len(dataset.held_out) == held_out
    assert sorted(firsts([*dataset.calibration, *dataset.held_out])) == list(range(total))


def test_the_draw_is_seeded_shuffled_and_across_sources(tmp_path):
    data = [folder_of(tmp_path / "a", range(20)), folder_of(tmp_path / "b", range(20, 40))]
    first, again, other = (firsts(read(X, data, calib_limit=16, seed=seed).calibration) for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 12 and first != sorted(first) and min(first) < 20 <= max(first)


def test_a_file_given_twice_is_read_once(tmp_path):
    folder = folder_of(tmp_path / "a", range(4))
    assert len(feeds(read(X, [folder, folder / ".." / "a", str(folder / "1.npz")]))) == 4


def test_test_data_is_the_held_out_set_and_never_calibrates(tmp_path, said):
    folder_of(tmp_path / "a", range(4))
    test = folder_of(tmp_path / "a" / "test", range(10, 16))
    dataset = read(X, tmp_path / "a", test_data=test, calib_limit=4)
    assert sorted(firsts(dataset.calibration)) == [0, 1, 2, 3]
    assert sorted(firsts(dataset.held_out)) == list(range(10, 16))
    assert "not calibrating on 6 files" in said.text
    with pytest.raises(OnnxhoneError, match="in --test-data too"):
        read(X, test, test_data=test)


def test_state_keeps_the_order_and_starts_from_zeros(tmp_path):
    model = model_with("float[N,2] x, float[2,N,3] h", "float[1] y, float[2,N,3] hn")
    dataset = read(model, folder_of(tmp_path / "a", range(12)), state=["hn=h"])
    assert (firsts(dataset.calibration), firsts(dataset.held_out)) == (list(range(9)), [9, 10, 11])
    steps = play(lambda feed: [None, feed["h"] + 1], dataset.held_out, dataset.state)
    assert [feed["h"].tolist() for feed, _ in steps] == [np.full((2, 1, 3), step).tolist() for step in range(3)]


@pytest.mark.parametrize(
    ("spec", "value", "expected"),
    [
        ("int64 c", "16000", np.int64(16000)),
        ("float[1] c", "1", np.float32([1])),
        ("int64[N,2] c", "480,640", np.int64([[480, 640]])),
        ("int64[1,2] c", "[[480, 640]]", np.int64([[480, 640]])),
        ("bool[1] c", "True", np.array([True])),
        ("float[1,3] c", "0.5", np.float32([[0.5] * 3])),
    ],
)
def test_input_values(spec, value, expected):
    (feed,) = feeds(read(f"{X}, {spec}", numbered([1]), input_values=[f"c={value}"]))
    np.testing.assert_array_equal(feed["c"], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--input-values rate=VALUE"),
        ({"input_values": ["rate"]}, "NAME=VALUE"),
        ({"input_values": ["rat=1"]}, "did you mean 'rate'"),
        ({"input_values": ["rate=fast"]}, "give a number"),
        ({"input_values": ["rate=1.5"]}, "takes int64"),
        ({"input_values": ["rate=1,2"]}, r"takes int64\[\], but got int64\[2\]"),
        ({"state": ["z=rate"]}, "unknown output 'z'"),
        ({"state": ["y=rate"]}, "cannot feed 'rate'"),
        ({"sample_shapes": {"x": (1, 3)}}, "only the dynamic axes"),
        ({"calib_limit": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OnnxhoneError, match=message):
        read(f"{X}, int64 rate", numbered([1]), **options)


def test_nan_and_constant_samples_are_named(said):
    read(X, [*numbered([1]), {"x": np.float32([[np.nan, 1]])}, {"x": np.zeros((1, 2), np.float32)}])
    assert "NaN or infinity in 'x' in 1 of 3 samples: data[1]" in said.text
    assert "constant values in 1 of 3 samples: data[2]" in said.text


def test_a_reader_that_reuses_its_buffer_and_cannot_rewind():
    class Reader:
        buffer, numbers = np.zeros((1, 2), np.float32), iter(range(6))

        def get_next(self):
            self.buffer[0, 0] = number = next(self.numbers, -1)
            return None if number < 0 else {"x": self.buffer}

    dataset = read(X, Reader())
    for _ in range(2):
        assert sorted(firsts([*dataset.calibration, *dataset.held_out])) == list(range(6))


def test_an_endless_iterator_is_drawn_from_and_left():
    drawn = firsts(read(X, (numbered([n])[0] for n in itertools.count()), calib_limit=16).calibration)
    assert len(set(drawn)) == 12 and 16 <= max(drawn) < 64


def test_samples_are_not_held_in_memory():
    model, size = model_with("float[1,N] x"), 2**16
    tracemalloc.start()
    dataset = read(model, ({"x": np.arange(size, dtype=np.float32)[None] + n} for n in range(64)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset.held_out) == 16 and peak < 8 * size * 4


def test_a_script_gives_samples_and_its_failure_names_the_line(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text("import numpy as np\ndef good():\n  yield np.float32([7, 0])\ndef bad():\n  yield 1 / 0\n")
    assert firsts(read(X, f"{script}:good").calibration) == [7]
    for suffix, message in {":bad": "line 5: ZeroDivisionError", ":god": "mean 'good'", "": "no function"}.items():
        with pytest.raises(OnnxhoneError, match=message):
            read(X, f"{script}{suffix}")


def test_missing_or_empty_data_is_refused(tmp_path):
    (tmp_path / "film.mp4").touch()
    cases = [
        (tmp_path / "none", "does not exist"),
        ("", "is empty"),
        (tmp_path, "holds no samples"),
        (tmp_path / "film.mp4", "module.py:function"),
        (iter([]), "used up"),
        (5, "holds no samples"),
        (iter(["words"]), "is a str, not a feed"),
    ]
    for data, message in cases:
        with pytest.raises(OnnxhoneError, match=message):
            read(X, data)


def test_source_files_lists_all_that_the_result_depends_on(tmp_path):
    names = ["data/a.png", "data/b/c.txt", "mine.py", "c.npy", "preprocessor_config.json", "tokenizer.json"]
    for name in [*names, "data/notes.md", "data/.hidden.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    options = Options(tmp_path / "data", f"{tmp_path}/mine.py:f", input_values=[f"c={tmp_path}/c.npy"])
    assert set(source_files(options, tmp_path / "model.onnx")) == {tmp_path / name for name in names}
