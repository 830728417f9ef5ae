import numpy as np
import onnx
import pytest
from samples.support import feeds, model_with, read

from onnxhone.errors import OnnxhoneError

BLOCK = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("array", [BLOCK, np.asfortranarray(BLOCK), BLOCK.astype(">f4"), BLOCK.astype(float)])
def test_every_storage_gives_the_same_array(tmp_path, save, array):
    save(tmp_path / "a.npz", x=array, n=np.int32(5), s=np.array(["é"]))
    (sample,) = read("float[4,2,3] x, int64 n, string[1] s", tmp_path).calibration
    sample.read()["x"][:] = 0  # A reader's change must not reach the next.
    feed = sample.read()
    np.testing.assert_array_equal(feed["x"], BLOCK, strict=True)
    np.testing.assert_array_equal(feed["n"], np.array(5, np.int64), strict=True)
    assert feed["x"].flags.c_contiguous and feed["s"].tolist() == ["é"]


@pytest.mark.parametrize(
    ("dims", "array", "expected"),
    [
        ("1,2,3", BLOCK, BLOCK[:, None]),
        ("batch,2,3", BLOCK, BLOCK[:, None]),
        ("1,2,3", BLOCK[:, None], BLOCK[:, None]),
        ("2,3", BLOCK, BLOCK),
        ("2,2,3", BLOCK, BLOCK.reshape(2, 2, 2, 3)),
        ("3,2,3", BLOCK, [BLOCK[:3]]),
        ("tokens,2,3", BLOCK, [BLOCK]),
        ("N,2,3", BLOCK[0], [BLOCK[:1]]),
    ],
)
def test_stacks_are_split_and_a_missing_batch_axis_is_added(tmp_path, dims, array, expected):
    np.save(tmp_path / "a.npy", array)
    found = sorted(feed["x"].tolist() for feed in feeds(read(f"float[{dims}] x", tmp_path / "a.npy")))
    assert found == [sample.tolist() for sample in expected]


def test_one_of_several_files_is_not_split_on_an_unnamed_axis(tmp_path):
    for offset, name in enumerate("ab"):
        np.save(tmp_path / name, BLOCK + offset)
    assert [feed["x"].shape for feed in feeds(read("float[n,2,3] x", tmp_path))] == [(4, 2, 3)] * 2


def test_stacked_inputs_stay_paired_and_labels_are_ignored(tmp_path, said):
    np.savez(tmp_path / "a.npz", x=BLOCK, i=np.arange(4), rate=8, label=np.array([{}, {}]))
    found = feeds(read("float[N,2,3] x, int64[N] i, int64 rate", tmp_path))
    assert sorted((f["x"][0, 0, 0], f["i"].item(), f["rate"].item()) for f in found) == [
        (6 * i, i, 8) for i in range(4)
    ]
    assert "not an input of the model: label" in said.text


def test_an_overridable_input_may_be_fed():
    model = model_with("float[2] x, float[1] gain", initializers="float[1] gain = {2}")
    x = np.float32([0, 1])
    assert sorted(map(list, feeds(read(model, [{"x": x}, {"gain": x[:1], "x": x}])))) == [["x"], ["x", "gain"]]


@pytest.mark.parametrize(
    ("spec", "array", "message"),
    [
        ("float[1,4]", np.zeros((1, 5), np.float32), r"'x' takes float32\[1,4\], but got float32\[1,5\]"),
        ("float[N,3,8,8]", np.zeros((8, 8, 3), np.float32), "channels before the height"),
        ("float[2]", np.uint8([1, 2]), r"but got uint8\[2\]"),
        ("int64[2]", np.float32([1, 2]), "convert it to int64"),
        ("int32[2]", np.int64([1, 2**40]), "convert it to int32"),
        ("float[2]", np.float64([1, 1e300]), "convert it to float32"),
        ("float[2]", np.array([{}, {}]), "pickled"),
    ],
)
def test_a_misfit_is_refused_at_once(tmp_path, spec, array, message):
    np.savez(tmp_path / "bad.npz", x=array)
    with pytest.raises(OnnxhoneError, match=f"(?s)bad.npz.*{message}"):
        read(f"{spec} x", tmp_path)


def test_uneven_stacks_are_refused():
    with pytest.raises(OnnxhoneError, match="4 for 'a', 3 for 'b'"):
        read("float[1,2,3] a, float[1,2,3] b", {"a": BLOCK, "b": BLOCK[:3]})


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
@pytest.mark.parametrize("kept", [0, 20, -8])
def test_a_truncated_file_is_named(tmp_path, save, name, kept):
    save(path := tmp_path / name, BLOCK)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OnnxhoneError, match=f"cannot read .*{name}"):
        read("float[4,2,3] x", tmp_path)


@pytest.mark.parametrize(("names", "expected"), [(("", ""), {"a": 0, "b": 1}), (("b", "a"), {"a": 1, "b": 0})])
def test_onnx_test_data_goes_by_name_or_else_position(tmp_path, names, expected):
    (folder := tmp_path / "test_data_set_0").mkdir()
    for index, name in enumerate(names):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.int64([index]), name), folder / f"input_{index}.pb")
    (folder / "output_0.pb").touch()
    assert feeds(read("int64[1] a, int64[1] b", tmp_path)) == [expected]
