import json

import numpy as np
import pytest
import soundfile
from samples.support import feeds, read

from onnxhone.errors import OnnxhoneError

WAVE = "float[batch,samples] x"


def tone(seconds, rate=16000):
    return 0.4 * np.sin(2 * np.pi * 220 * np.arange(int(seconds * rate)) / rate)


def configure(folder, family, **settings):
    config = {"feature_extractor_type": f"{family}FeatureExtractor", "sampling_rate": 16000} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


def heard(folder, inputs, seconds=1, **options):
    soundfile.write(folder / "a.wav", tone(seconds), 16000, "FLOAT")
    return feeds(read(inputs, folder / "a.wav", folder / "model.onnx", **options))


@pytest.mark.parametrize(("name", "error"), [("a.WAV", 1e-3), ("é.flac", 1e-3), ("a.ogg", 0.03), ("a.mp3", 0.03)])
def test_stereo_at_another_rate_in_clips_without_seams(tmp_path, name, error):
    soundfile.write(tmp_path / name, tone(2, 44100)[:, None] * [1.5, 0.5], 44100)
    found = feeds(read("float[1,500] x, float[1] h", tmp_path, preprocess="rate=16000", state=["y=h"]))
    wave = np.concatenate([feed["x"][0] for feed in found])
    np.testing.assert_allclose(wave[500:-500], tone(2)[500:-500], atol=error)


@pytest.mark.parametrize(
    ("inputs", "chain", "shapes", "peak"),
    [
        (WAVE, "", [(1, 40000)], 0.4),
        (WAVE, "seconds=1", [(1, 16000)] * 2, 0.4),
        ("float[N] x", "scale=32768", [(40000,)], 13107),
        ("int16[1,1,N] x", "", [(1, 1, 40000)], 13107),
        ("float[2,48000,1] x", "", [(2, 48000, 1)], 0.4),
    ],
)
def test_waveforms(tmp_path, inputs, chain, shapes, peak):
    found = [feed["x"] for feed in heard(tmp_path, inputs, 2.5, preprocess=f"rate=16000 {chain}")]
    assert [x.shape for x in found] == shapes and found[0].max() == pytest.approx(peak, rel=1e-3)


def test_whisper_gets_its_features_for_each_half_minute(tmp_path):
    from transformers import WhisperFeatureExtractor

    configure(tmp_path, "Whisper")
    found = [feed["input_features"] for feed in heard(tmp_path, "float[batch,80,3000] input_features", 32)]
    expected = WhisperFeatureExtractor()(tone(32)[480000:], sampling_rate=16000)["input_features"]
    assert sorted(np.allclose(features, expected, atol=1e-3) for features in found) == [False, True]


@pytest.mark.parametrize(("length", "total"), [("samples", 16000), (20000, 20000)])
def test_wav2vec2_gets_a_normalized_wave_and_its_mask(tmp_path, length, total):
    configure(tmp_path, "Wav2Vec2", do_normalize=True)
    (feed,) = heard(tmp_path, f"float[batch,{length}] input_values, int64[batch,{length}] attention_mask")
    np.testing.assert_allclose(feed["input_values"][0, :16000], tone(1) / tone(1).std(), atol=1e-4)
    assert feed["attention_mask"].tolist() == [[1] * 16000 + [0] * (total - 16000)]


def test_a_damaged_file_is_named_and_skipped(tmp_path, said):
    soundfile.write(tmp_path / "a.wav", tone(1), 16000)
    soundfile.write(tmp_path / "empty.wav", tone(0), 16000)
    (tmp_path / "b.flac").write_text("not audio")
    assert len(feeds(read(WAVE, tmp_path, preprocess="rate=8000"))) == 1
    assert "b.flac: Format not recognised" in said.text and "empty.wav: it holds no sound" in said.text


@pytest.mark.parametrize(
    ("inputs", "chain", "family", "message"),
    [
        (WAVE, None, None, "(?s)nothing gives the sample rate.*--preprocess rate=16000"),
        (WAVE, "imagenet", None, "no preprocessing step 'imagenet'"),
        (WAVE, "rate=16", None, "no preprocessing step"),
        (WAVE, "rate=8000", "Wav2Vec2", "Wav2Vec2FeatureExtractor takes 16000"),
        ("float[1,80,3000] input_features", "rate=16000", None, "put its preprocessor_config.json beside"),
        (f"{WAVE}, int64 sr", "rate=16000", None, "--input-values sr=VALUE"),
    ],
)
def test_refusals(tmp_path, inputs, chain, family, message):
    if family:
        configure(tmp_path, family)
    with pytest.raises(OnnxhoneError, match=message):
        heard(tmp_path, inputs, preprocess=chain)
