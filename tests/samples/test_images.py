import io
import re

import numpy as np
import pytest
from PIL import Image
from samples.support import feeds, model_with, read

from onnxhone.errors import OnnxhoneError

FIXED, OPEN = "float[1,3,8,8] x", "float[N,3,H,W] x"
COLOUR = np.array([200, 100, 50])
NOISE = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)


@pytest.fixture
def flat(tmp_path):
    Image.new("RGB", (40, 20), tuple(COLOUR)).save(tmp_path / "flat.png")
    return tmp_path / "flat.png"


@pytest.fixture
def noise(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "noise.png")
    return tmp_path / "noise.png"


def only(*args, **options):
    (feed,) = feeds(read(*args, **options))
    return feed["x"]


def planes(image):
    return np.asarray(image).transpose(2, 0, 1)[None]


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ("unit-rgb", COLOUR / 255),
        ("raw-bgr", COLOUR[::-1]),
        ("imagenet", (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("imagenet bgr", ((COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[::-1]),
        ("imagenet mean=0.5 std=0.5", COLOUR / 127.5 - 1),
        ("bgr mean=1,2,3", [49, 98, 197]),
        ("BGR, mean = 1, 2, 3,scale=2", [98, 196, 394]),
        (["mean=127.5", "scale=1/128"], (COLOUR - 127.5) / 128),
        ("gray scale=1", [124] * 3),
    ],
)
def test_values(flat, chain, expected):
    np.testing.assert_allclose(only(FIXED, flat, preprocess=chain)[0, :, 4, 4], expected, atol=1e-5)
    np.testing.assert_allclose(only("float[1,8,8,3] x", flat, preprocess=chain)[0, 4, 5], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "chain", "shape"),
    [
        (OPEN, "raw-bgr", (1, 3, 20, 40)),
        (OPEN, "imagenet", (1, 3, 224, 224)),
        (OPEN, "resize=6x10 scale=1", (1, 3, 6, 10)),
        (OPEN, "resize-shortest=10 scale=1", (1, 3, 10, 20)),
        (OPEN, "resize-shortest=10,max:12 scale=1", (1, 3, 6, 12)),
        (OPEN, "resize-longest=10 scale=1", (1, 3, 5, 10)),
        (OPEN, "resize-height=30 multiple=16 scale=1", (1, 3, 32, 64)),
        ("float[N,3,10,W] x", "unit-rgb", (1, 3, 10, 20)),
        ("float[1,1,6,7] x", "unit-rgb", (1, 1, 6, 7)),
        ("float[batch,num_channels,height,width] x", "clip", (1, 3, 224, 224)),
        ("float[3,6,7] x", "unit-rgb", (3, 6, 7)),
        ("uint8[N,6,7,3] x", None, (1, 6, 7, 3)),
    ],
)
def test_sizes(flat, spec, chain, shape):
    assert only(spec, flat, preprocess=chain).shape == shape


def test_resize_and_crop_match_pillow(noise):
    expected = Image.fromarray(NOISE).resize((32, 16), Image.BICUBIC).crop((12, 4, 20, 12))
    found = only(FIXED, noise, preprocess="resize-shortest=crop:0.5,bicubic crop scale=1")
    np.testing.assert_array_equal(found, planes(expected))


@pytest.mark.parametrize(
    ("step", "column"),
    [("letterbox", [114] * 2 + [200] * 4 + [114] * 2), ("letterbox=pad:0,top-left", [200] * 4 + [0] * 4)],
)
def test_letterbox(flat, step, column):
    assert (
        only(OPEN, flat, preprocess=f"{step} scale=1", sample_shapes={"x": (1, 3, 8, 8)})[0, 0, :, 0].tolist() == column
    )


@pytest.mark.parametrize("chain", ["imagenet bgr", "clip", "yolo", "raw-bgr mean=1,2,3"])
def test_the_announced_chain_can_be_pasted(noise, said, chain):
    expected = only("float[1,3,8,12] x", noise, preprocess=chain)
    announced = re.search('"(.*)"', said.text)[1]
    np.testing.assert_array_equal(only("float[1,3,8,12] x", noise, preprocess=announced), expected)


def test_a_folder_as_it_really_is(tmp_path, said):
    grey = Image.new("RGB", (9, 9), (100,) * 3)
    images = {
        "a.JPG": grey,
        "née/图.webp": grey,
        "née/deep/l.BMP": grey.convert("L"),
        "p.png": grey.quantize(),
        "rgba.PNG": grey.convert("RGBA"),
        "cmyk.jpeg": grey.convert("CMYK"),
        "sixteen.png": Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)),
        "sixteen.tiff": Image.fromarray(np.full((9, 9), 100 * 257, ">u2")),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    for name in ["._a.JPG", "Thumbs.db", "empty.png", *(f"label{n}.txt" for n in range(20))]:
        (tmp_path / name).touch()
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.JPG").read_bytes()[:-20])
    found = [only(FIXED, tmp_path / name, preprocess="scale=1") for name in images]
    assert "10 images" in read(FIXED, tmp_path, preprocess="scale=1").description
    np.testing.assert_allclose(found, np.full((len(images), 1, 3, 8, 8), 100), atol=2)
    assert sorted(re.findall(r"skipped .*?(\w+\.\w+): ", said.text)) == ["cut.jpg", "empty.png"]


def test_files_of_other_kinds_are_counted_aloud(tmp_path, said):
    for name in ("a.HEIC", "b.heic", "c.mov", "Thumbs.db"):
        (tmp_path / name).touch()
    with pytest.raises(OnnxhoneError, match=r"no samples, only 3 files .*\(2 .heic, 1 .mov\)"):
        read(FIXED, tmp_path, preprocess="clip")
    Image.fromarray(NOISE).save(tmp_path / "d.png")
    read(FIXED, tmp_path, preprocess="clip")
    assert "leaving out 3 files that onnxhone cannot read (2 .heic, 1 .mov)" in said.text


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(NOISE).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(only(OPEN, tmp_path, preprocess="scale=1"), planes(np.rot90(NOISE, -1)))


def test_only_drawn_images_are_decoded_and_only_once(tmp_path, monkeypatch):
    for index in range(10):
        Image.fromarray(np.roll(NOISE, index, 0)).save(tmp_path / f"{index}.bmp")
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or real_open(file))
    assert len(feeds(read(FIXED, tmp_path, preprocess="clip", calib_limit=4))) == len(opened) == 4


def test_a_fixed_batch_holds_different_images(tmp_path):
    for index in range(3):
        Image.new("L", (4, 4), index).save(tmp_path / f"{index}.png")
    found = feeds(read("float[2,3,8,8] x, int64[2,8,8] pixel_mask", tmp_path, preprocess="scale=1"))
    assert sorted(feed["x"][:, 0, 0, 0].tolist() for feed in found) == [[0, 1], [2, 2]]
    assert found[0]["pixel_mask"].sum() == 2 * 8 * 8


def test_the_picture_shows_true_colours(flat):
    picture = Image.open(io.BytesIO(read(FIXED, flat, preprocess="raw-bgr").calibration[0].picture()))
    assert (picture.format, picture.size) == ("JPEG", (8, 8))
    np.testing.assert_allclose(picture.getpixel((4, 4)), COLOUR, atol=3)


@pytest.mark.parametrize(
    ("spec", "metadata", "size", "padding"),
    [
        (OPEN, {"task": "detect"}, (32, 48), 8),
        (OPEN, {"task": "detect", "stride": "16", "imgsz": "[48, 48]"}, (32, 48), 8),
        ("float[1,3,48,48] x", {"task": "pose", "stride": "16", "imgsz": "[48, 48]"}, (48, 48), 24),
        (OPEN, {"task": "detect", "description": "Ultralytics YOLO11n model trained on rtdetr/a.yaml"}, (32, 48), 8),
        (OPEN, {"task": "detect", "description": "Ultralytics rtdetr-l model"}, (32, 48), 0),
        (OPEN, {"task": "detect", "description": "Ultralytics best model", "head": "RTDETRDecoder"}, (32, 48), 0),
        (OPEN, {"task": "depth", "stride": "16"}, (32, 48), 0),
    ],
)
def test_ultralytics_pads_or_stretches(flat, said, spec, metadata, size, padding):
    x = only(model_with(spec, author="Ultralytics", **{"imgsz": "[32, 48]"} | metadata), flat)
    assert x.shape[2:] == size and np.isclose(x[0, 0, :, 0], 114 / 255).sum() == padding
    assert "Ultralytics metadata" in said.text


@pytest.mark.parametrize(("size", "steps"), [("[8, 8]", "resize-shortest=8 crop=8"), ("[12, 8]", "resize=12x8")])
def test_ultralytics_classifiers_crop_only_to_a_square(noise, size, steps):
    x = only(model_with(OPEN, author="Ultralytics", task="classify", imgsz=size), noise)
    np.testing.assert_array_equal(x, only(OPEN, noise, preprocess=f"{steps} unit-rgb"))


@pytest.mark.parametrize("size", [(7, 9), (33, 50)])
def test_linear_is_opencvs(noise, size):
    import cv2

    found = only(OPEN, noise, preprocess=f"resize={size[0]}x{size[1]},linear scale=1")
    np.testing.assert_allclose(found, planes(cv2.resize(NOISE, size[::-1])), atol=1)


@pytest.mark.parametrize(
    ("spec", "chain", "message"),
    [
        (FIXED, None, "(?s)nothing says how to normalize.*--preprocess imagenet"),
        (FIXED, "letterbox", "does not say how to normalize"),
        (FIXED, "imagnet", "did you mean 'imagenet'"),
        (FIXED, "yolo clip", "several presets"),
        (FIXED, "rgb bgr scale=1", "several channel orders"),
        (FIXED, "mean=1,2", "mean=A,B,C"),
        (FIXED, "std=0", "without a zero"),
        (FIXED, "scale=1/0", "cannot read"),
        (FIXED, "yolo resize=cubic", "bicubic"),
        (FIXED, "yolo letterbox=pad:300", "cannot read"),
        (FIXED, "resize-shortest scale=1", "is 8x16 after preprocessing"),
        (OPEN, "resize scale=1", "needs a size"),
        ("float[1,1,8,8] x", "imagenet", "three channels"),
        ("uint8[1,3,8,8] x", "unit-rgb", "cannot hold"),
        ("float[1,80] x", "unit-rgb", "the data is images"),
        (f"{FIXED}, int64[1,2] size", "unit-rgb", "--input-values size=VALUE"),
    ],
)
def test_refusals(flat, spec, chain, message):
    with pytest.raises(OnnxhoneError, match=message):
        read(spec, flat, preprocess=chain)
