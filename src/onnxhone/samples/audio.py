"""Samples from audio files: mono clips at the model's rate, as they are or through its feature extractor."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from onnxhone.arguments import Texts, listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.tensors import Array
from onnxhone.progress import say
from onnxhone.samples.arrays.stored import keep_feed
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Origin, Sample
from onnxhone.samples.inputs import Input
from onnxhone.samples.pool import Pool, batches, count, filled, reservoir
from onnxhone.samples.processors import PROCESSOR_CONFIGS, Processor, processor_files, settings_in

CLIP_SECONDS = 30  # Where nothing fixes the length. Attention over a whole recording would exhaust the memory.
_FEATURES = ("input_features", "input_values")
_AUDIO_KEYS = {"sampling_rate", "feature_extractor", "audio_processor"}
_MARGIN_SECONDS = 0.1  # Read on each side of a clip, so that neither the decoder nor the resampler sees an edge.
_USAGE = 'write it as "rate=16000", and if need be "seconds=10" for the length of a clip or "scale=32768"'
_RATE_HINT = "give the rate at which the model was trained, as in --preprocess rate=16000"


def _settings(chain: Texts | None) -> dict[str, float]:
    settings = {}
    for word in re.sub(r"\s*=\s*", "=", " ".join(listed(chain)).lower()).replace(",", " ").split():
        match = re.fullmatch(r"(rate)=(\d{4,6})|(seconds|scale)=(\d*\.?\d+)", word)
        if not match or not float(match[2] or match[4]):
            raise OnnxhoneError(f"the data is audio, which has no preprocessing step {word!r}", _USAGE)
        settings[match[1] or match[3]] = float(match[2] or match[4])
    return settings


def expects_audio(feeder: Feeder, chain: Texts | None) -> bool:
    return any(spec.name in _FEATURES for spec in feeder.wanted) or "rate" in " ".join(listed(chain)).lower()


def _time_axis(spec: Input) -> int | None:
    """Of an input that can hold mono waveforms: [time], [batch, time], or that with an axis for the one channel."""
    if spec.role is not None or not (spec.dtype.kind == "f" or spec.dtype == np.int16):
        return None
    if spec.rank == 3:
        return 1 if spec.size(2) == 1 else 2 if spec.size(1) == 1 or "chan" in str((spec.dims or ())[1]) else None
    return spec.rank - 1 if spec.rank in (1, 2) else None


@dataclass(frozen=True)
class Clip:
    file: Path
    start: int  # In samples at the model's rate.
    label: str
    is_whole: bool


def _skip(file: Path, error: Exception) -> None:
    say(f"skipped {file}: {getattr(error, 'error_string', error)}")


def _clips(file: Path, rate: int, length: int) -> Iterator[Clip]:
    import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            total = sound.frames * rate // sound.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        return _skip(file, error)
    if not total:
        say(f"skipped {file}: it holds no sound")
    starts = range(0, total, length)
    if len(starts) > 1 and total - starts[-1] < min(length, rate):  # A scrap at the end may be too short to run.
        starts = starts[:-1]
    for start in starts:
        yield Clip(file, start, f"{file} at {start / rate:g} s" if total > length else str(file), total <= length)


def _decode(clip: Clip, rate: int, length: int) -> Array | None:
    import soundfile
    import soxr

    try:
        with clip.file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            own, margin = sound.samplerate, int(_MARGIN_SECONDS * rate)
            first = max(clip.start - margin, 0)
            first -= first % (rate // math.gcd(rate, own))  # So that it falls on a sample at both rates.
            sound.seek(first * own // rate)
            frames = sound.read((clip.start + length + margin - first) * own // rate, "float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        _skip(clip.file, error)
        return None
    wave: Array = frames.mean(1) if own == rate else soxr.resample(frames.mean(1), own, rate)
    return wave[clip.start - first :][:length]


class AudioEncoder:
    """Turns a batch of clips into a feed."""

    def __init__(self, feeder: Feeder, chain: Texts | None, location: hub.Location | None) -> None:
        self._feeder, settings = feeder, _settings(chain)
        files = {} if "scale" in settings else processor_files(location)
        if "rate" in settings and not any(_AUDIO_KEYS & settings_in(path).keys() for path in files.values()):
            files = {}  # They belong to another model in the folder.
        hint = 'give arrays; if the model takes the waveform as it is, give --preprocess "rate=RATE scale=1"'
        self._extractor = Processor("audio", files, hint) if files else None
        facts = self._extractor.facts if self._extractor else {}
        self._spec = spec = self._choose_input()
        self.rate = int(facts.get("sampling_rate") or settings.get("rate", 0))
        if not self.rate:
            raise OnnxhoneError(
                f"nothing gives the sample rate for input {spec.name!r}: the model has no {PROCESSOR_CONFIGS[0]}",
                _RATE_HINT,
            )
        if settings.get("rate", self.rate) != self.rate:
            raise OnnxhoneError(
                f"--preprocess gives rate={settings['rate']:g}, but the model's {facts['class']} takes {self.rate}",
                "leave out the rate: every file is resampled to the model's",
            )
        axis = _time_axis(spec)
        self._fixed = spec.size(1 if axis is None else axis)  # Samples, or else frames of features.
        asked = max(round(settings["seconds"] * self.rate), 1) if "seconds" in settings else None
        most = facts.get("n_samples") or (None if axis is None else self._fixed)
        self.length: int = min(filter(None, (asked, most)), default=CLIP_SECONDS * self.rate)
        self.batch = (spec.size(0) or 1) if spec.rank != 1 else 1
        self._scale = settings.get("scale", 1 if spec.dtype.kind == "f" else 32768)
        self.description = f"{self.rate} Hz, {facts.get('class') or f'from -{self._scale:g} to {self._scale:g}'}"
        origin = next(iter(files), "--preprocess")
        say(f"reading audio in mono clips of up to {self.length / self.rate:g} s ({self.description}), by {origin}")

    def _choose_input(self) -> Input:
        specs = [self._feeder.sized(spec) for spec in self._feeder.wanted]
        able = [spec for spec in specs if _time_axis(spec) is not None]
        if self._extractor:
            able = [spec for spec in specs if spec.name in _FEATURES] or [s for s in specs if s.dtype.kind == "f"]
        if not able:
            raise OnnxhoneError(
                f"the data is audio, but the model takes {self._feeder.listing()}",
                f"for an input of features, put its {PROCESSOR_CONFIGS[0]} beside the model; else give arrays",
            )
        return able[0]

    def _waveforms(self, waves: Sequence[Array]) -> Feed:
        spec, length = self._spec, self._fixed or max(map(len, waves))
        values = np.stack([np.pad(wave, (0, length - len(wave))) for wave in waves]) * np.float32(self._scale)
        if spec.dtype.kind != "f":
            values = np.rint(values).clip(-32768, 32767).astype(spec.dtype)
        if spec.rank == 3:
            values = np.expand_dims(values, 3 - (_time_axis(spec) or 0))
        mask = np.arange(length) < np.array([[len(wave)] for wave in waves])
        return {spec.name: values[0] if spec.rank == 1 else values, "attention_mask": mask}

    def _features(self, extractor: Processor, waves: Sequence[Array], label: str) -> Feed:
        masked = any(spec.role == "mask" for spec in self._feeder.wanted)
        arrays: Feed = extractor.ask("extract", f"prepare {label}", list(waves), self._fixed, masked)
        chief = extractor.facts["model_input_names"][0]
        return arrays | ({self._spec.name: arrays[chief]} if chief in arrays else {})

    def sample(self, clips: Sequence[Clip]) -> Sample | None:
        decoded = ((clip, _decode(clip, self.rate, self.length)) for clip in clips)
        if not (named := {clip: wave for clip, wave in decoded if wave is not None and wave.size}):
            return None
        label, waves = next(iter(named)).label, filled(list(named.values()), self.batch)
        arrays = self._features(self._extractor, waves, label) if self._extractor else self._waveforms(waves)
        feed = {}
        for spec in self._feeder.wanted:
            if (array := arrays.get("attention_mask" if spec.role == "mask" else spec.name)) is None:
                raise self._feeder.lacking(spec, "audio")
            feed[spec.name] = array.astype(spec.dtype) if spec.role == "mask" else array
        return Sample(label, keep_feed(feed), origins=[Origin(clip.file, is_whole=clip.is_whole) for clip in named])


def read_audio(files: Sequence[Path], encoder: AudioEncoder, limit: int, rng: random.Random | None) -> Pool:
    wanted = limit * encoder.batch
    opened, _ = reservoir(files, wanted, rng, lambda _, file: file)  # Each gives a clip at least.
    clips = (clip for file in opened for clip in _clips(file, encoder.rate, encoder.length))
    drawn, _ = reservoir(clips, wanted, rng, lambda _, clip: clip)
    return Pool(
        [partial(encoder.sample, batch) for batch in batches(drawn, encoder.batch)],
        f"{count(len(files), 'audio file')} ({encoder.description})",
    )
