import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from samples.support import feeds, read

from onnxhone.errors import OnnxhoneError
from onnxhone.samples import processors

OPEN = "float[batch,num_channels,height,width] pixel_values"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).resize((90, 60))
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CONFIGS = {
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "MobileViT": {"size": 48, "crop_size": 32, "do_flip_channel_order": True},
    "PoolFormer": {"size": 32, "crop_size": 32, "crop_pct": 0.9},
    "Levit": {"size": 32, "crop_size": 32},
    "Sam": {"size": {"longest_edge": 48}, "pad_size": {"height": 48, "width": 48}},
    "Donut": {"size": {"height": 64, "width": 48}, "do_align_long_axis": True},
    "DPT": {"size": {"height": 56, "width": 56}, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
    "Detr": {"size": {"max_height": 48, "max_width": 48}, "do_pad": True, "pad_size": {"height": 48, "width": 48}},
    "EfficientNet": {"size": {"height": 32, "width": 32}, "rescale_offset": True, "rescale_factor": 1 / 127.5},
}


def configure(folder, family, file="preprocessor_config.json", **settings):
    config = {"image_processor_type": f"{family}ImageProcessor"} | CONFIGS.get(family, {}) | settings
    nested = {"image_processor": config} if file == "processor_config.json" else config
    (folder / file).write_text(json.dumps(nested), "utf-8")


def sample(folder, inputs=OPEN, image=PHOTO, **options):
    image.save(folder / "a.png")
    return read(inputs, folder / "a.png", folder / "model.onnx", **options).calibration[0]


@pytest.mark.parametrize("family", CONFIGS)
def test_the_pixels_are_the_librarys_and_the_picture_has_true_colours(tmp_path, family):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    configure(tmp_path, family)
    expected = AutoImageProcessor.from_pretrained(tmp_path)(PHOTO)["pixel_values"][0]
    np.testing.assert_array_equal(sample(tmp_path).read()["pixel_values"], [expected])
    picture = Image.open(io.BytesIO(sample(tmp_path, image=Image.new("RGB", (60, 60), (200, 100, 50))).picture()))
    np.testing.assert_allclose(picture.getpixel((picture.width // 2, picture.height // 2)), (200, 100, 50), atol=6)


@pytest.mark.parametrize(("side", "rows"), [(48, 32), (24, 16)])
def test_the_mask_hides_the_padding(tmp_path, side, rows):
    configure(tmp_path, "Detr")
    mask = sample(tmp_path, f"{OPEN}, int64[batch,{side},{side}] pixel_mask").read()["pixel_mask"]
    np.testing.assert_array_equal(mask[0], np.broadcast_to(np.arange(side)[:, None] < rows, (side, side)))


def test_a_downloaded_repository_with_a_nested_config_saved_by_notepad(tmp_path):
    configure(tmp_path, "ViT", "processor_config.json", size=8, **HALVES)
    (path := tmp_path / "processor_config.json").write_text(path.read_text(), "utf-8-sig")
    (tmp_path / "onnx").mkdir()
    expected = np.asarray(PHOTO.resize((8, 8), Image.BILINEAR)) / 127.5 - 1
    np.testing.assert_allclose(sample(tmp_path / "onnx", "float[1,8,8,3] x").read()["x"], [expected], atol=1e-6)


@pytest.mark.parametrize(
    ("family", "settings", "steps"),
    [
        ("ViT", {"size": 224}, "resize=16"),
        ("CLIP", {"size": {"shortest_edge": 64}, "crop_size": 32}, "resize-shortest=32,bicubic crop=16"),
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 133}, "pad_size": None}, "resize=16"),
    ],
)
def test_a_model_exported_at_another_size(tmp_path, said, family, settings, steps):
    configure(tmp_path, family, **settings, **HALVES)
    expected = sample(tmp_path, preprocess=f"{steps} scale=1/255 mean=0.5 std=0.5").read()["pixel_values"]
    np.testing.assert_allclose(sample(tmp_path, "float[1,3,16,16] x").read()["x"], expected, atol=1e-6)
    assert "at the model's size, 16x16" in said.text


def test_a_hand_written_config_that_only_stretches_and_normalizes(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 8, "image_mean": 0.25, "image_std": 2}')
    expected = sample(tmp_path, preprocess="resize=8 scale=1/255 mean=0.25 std=2").read()["pixel_values"]
    np.testing.assert_allclose(sample(tmp_path).read()["pixel_values"], expected, atol=1e-6)
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(OnnxhoneError, match=r"cannot read .*preprocessor_config\.json"):
        sample(tmp_path)


def test_a_fixed_batch_is_padded_by_the_processor(tmp_path):
    configure(tmp_path, "Detr", pad_size=None)
    PHOTO.save(tmp_path / "a.png")
    PHOTO.rotate(90, expand=True).save(tmp_path / "b.png")
    (feed,) = feeds(read("float[2,3,H,W] x, int64[2,H,W] pixel_mask", tmp_path, tmp_path / "model.onnx"))
    assert feed["x"].shape == (2, 3, 48, 48) and feed["pixel_mask"].sum((1, 2)).tolist() == [32 * 48] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"size": 8, "do_normalize": true}', "names no class"),
        ('{"size": 8, "crop_pct": 0.9, "image_mean": 0.5, "image_std": 0.5}', "names no class"),
        ('{"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}', "never runs"),
    ],
)
def test_an_unusable_config_is_not_guessed_at(tmp_path, config, message):
    (tmp_path / "preprocessor_config.json").write_text(config)
    with pytest.raises(OnnxhoneError, match=f"(?s){message}.*--preprocess"):
        sample(tmp_path)


def test_a_worker_that_has_left_is_replaced(tmp_path):
    configure(tmp_path, "ViT", size=8)
    processor = processors.Processor("image", processors.processor_files(tmp_path / "model.onnx"), "")
    processors._LIGHT._process.kill()
    assert processor.ask("process", "", [PHOTO])["pixel_values"].shape == (1, 3, 8, 8)


PROGRAM = """
import sys
from onnxhone.samples.processors import Processor, processor_files
print(Processor("image", processor_files("model.onnx"), "").facts["class"], {"torch", "transformers"} & {*sys.modules})
"""


def test_an_installed_torch_is_left_alone_and_nothing_is_printed(tmp_path):
    configure(tmp_path, "ViT")
    for folder, file, text in [
        ("torch", "__init__.py", "open('imported', 'w')"),
        ("torch-2.9.0.dist-info", "METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.9.0\n"),
    ]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text(text)
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "ViTImageProcessor set()\n") and not (tmp_path / "imported").exists()
