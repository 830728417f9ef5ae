"""The word error rate, of what a CTC model decodes or of generated texts."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import WORD_ERRORS, Labelled, paired
from onnxhone.measure.tasks.text import Text, is_special
from onnxhone.model.tensors import Array
from onnxhone.options import Options
from onnxhone.progress import say
from onnxhone.samples.feeds import Sample
from onnxhone.samples.labels.reading import TRANSCRIPTS, read_labels
from onnxhone.samples.pool import count


def _words(text: str) -> str:
    """Case and punctuation do not count. An apostrophe joins a word, and any other mark parts two."""
    text = (
        unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    )
    return " ".join("".join(" " if unicodedata.category(char)[0] == "P" else char for char in text).split())


def word_errors(truth: str, text: str) -> tuple[int, int]:
    """The words that are changed, dropped or added, and how many the truth has."""
    import jiwer

    truth, text = _words(truth), _words(text)
    if not truth:
        return len(text.split()), 0
    found = jiwer.process_words(truth, text)
    return found.substitutions + found.deletions + found.insertions, len(truth.split())


class Transcripts:
    """The true texts of some samples. Labels that do not fit them are refused here, before any model runs."""

    def __init__(self, options: Options, samples: Sequence[Sample]) -> None:
        labels = read_labels(options, samples, TRANSCRIPTS, may_be_blank=True)
        origins = [origin for sample in samples for origin in sample.origins]
        for origin, label in zip(origins, labels, strict=True):
            if not isinstance(label, str | int | float):
                raise OnnxhoneError(f"the label of {origin} is not a text", "give --labels the transcripts")
        self._truths = [str(label) if at.is_whole else None for at, label in zip(origins, labels, strict=True)]
        cut, hint = self._truths.count(None), 'give shorter recordings, or longer clips with --preprocess "seconds=N"'
        if cut == len(origins):
            raise OnnxhoneError("every recording is cut into clips, which its transcript cannot be matched with", hint)
        if not any(_words(truth or "") for truth in self._truths):
            raise OnnxhoneError(f"--labels {options.labels} holds no words", "give it the transcripts")
        if cut:
            say(f"the word error rate leaves out {count(cut, 'clip')} of longer recordings; {hint}")

    def compare(self, original: Sequence[str], variant: Sequence[str]) -> Labelled:
        """Each has a text for each row of the samples."""
        rows = [row for row in zip(self._truths, original, variant, strict=True) if row[0] is not None]
        ours, totals = zip(*(word_errors(truth or "", text) for truth, text, _ in rows), strict=True)
        return paired(WORD_ERRORS, ours, [word_errors(truth or "", text)[0] for truth, _, text in rows], totals)


class Decoded(Metric):
    """What a CTC model spells."""

    def settle(self) -> None:
        if not self.role.names:
            raise self.unfit("nothing gives its alphabet", "put its config.json and vocab.json beside it")
        self._transcripts = Transcripts(self.options, self.samples)

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        assert isinstance(self.role.reading, Text)
        lines = (
            [self.role.names.get(key, "") for key in line]
            for line in self.role.reading.lines(self.role.answer(outputs))
        )
        return ["".join(token for token in line if not is_special(token)) for line in lines]

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        return self._transcripts.compare(original, [text or "" for text in variant])


def word_error_rates(
    options: Options, samples: Sequence[Sample], original: Sequence[str], variant: Sequence[str]
) -> Labelled:
    """Both models' texts for the samples, against those that --labels gives."""
    return Transcripts(options, samples).compare(original, variant)
