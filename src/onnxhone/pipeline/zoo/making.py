"""Making a model's entries one after another, and recording each as soon as it is whole."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from onnxhone.errors import OnnxhoneError
from onnxhone.model import hub
from onnxhone.model.load import load, source_files
from onnxhone.model.save import Draft, save, save_text, writing
from onnxhone.pipeline.job import VARIANT_OPTIONS, Job
from onnxhone.pipeline.options import Options
from onnxhone.pipeline.original import runtime_for
from onnxhone.pipeline.zoo.entries import Entry
from onnxhone.pipeline.zoo.index import file_digest
from onnxhone.pipeline.zoo.keys import Table
from onnxhone.pipeline.zoo.presets import ORIGINAL
from onnxhone.pipeline.zoo.records import Figures, Record, record_path
from onnxhone.pipeline.zoo.task import Reporter, Task

REPORTS = "reports"


def _copy(entry: Entry) -> Path:
    model = load(entry.model)
    if entry.is_in_place:
        return entry.output
    if len(source_files(model)) > 1:  # Under its own name, one model's data file could replace another's.
        save(model, entry.output, external_data=True)
        return entry.output
    with Draft(entry.output) as draft, writing(entry.output):
        shutil.copyfile(hub.local_path(entry.model), draft.path)
        return draft.publish()


class _Maker:
    """Keeps one job, with its samples, answers and simplified model, for as long as the entries can share it."""

    def __init__(self, report: Reporter) -> None:
        self._report = report
        self._job: Job | None = None
        self._shared: Table = {}

    def _job_for(self, entry: Entry, options: Options) -> Job:
        shared = {key: value for key, value in entry.options.items() if key not in VARIANT_OPTIONS}
        if self._job is not None and shared == self._shared:
            self._job = self._job.varied(options)
        else:
            self._job = None  # Free its memory first.
            self._job, self._shared = Job(entry.model, options), shared
        return self._job

    def _variant(self, entry: Entry) -> tuple[Path, Figures]:
        options = Options(**entry.options)
        with runtime_for(options):
            job = self._job_for(entry, options)
            job.refuse_impossible(entry.base)
            made = job.make(entry.base, entry.output)
            self._report(job.summary([made]), entry.folder / REPORTS / entry.path.with_suffix(""))
        figures = Figures(
            made.verdict, made.size_bytes, made.size, made.speedup, made.agreement, made.reason, list(made.notes)
        )
        return made.path, figures

    def make(self, entry: Entry, fingerprint: str) -> Figures:
        with writing(entry.output):
            entry.output.parent.mkdir(parents=True, exist_ok=True)
        path, figures = (_copy(entry), None) if entry.base == ORIGINAL else self._variant(entry)
        files = source_files(load(path))
        figures = figures or Figures(ORIGINAL, sum(file.stat().st_size for file in files))
        digests = {os.path.relpath(file, entry.output.parent.resolve()): file_digest(file) for file in files}
        save_text(Record(fingerprint, digests, figures).to_json(), record_path(entry))
        return figures


def make_all(task: Task) -> Iterator[Figures | OnnxhoneError]:
    """What became of each entry, in order."""
    maker = _Maker(task.report)
    for entry, fingerprint in task.entries:
        try:
            yield maker.make(entry, fingerprint)
        except OnnxhoneError as error:
            yield OnnxhoneError(error.cause, error.hint)
