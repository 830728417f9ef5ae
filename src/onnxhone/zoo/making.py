"""Making a model's entries one after another, and recording each as soon as it is whole."""

import os
from collections.abc import Iterator
from pathlib import Path

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.digests import file_digest
from onnxhone.model.io.load import load, source_files
from onnxhone.model.io.save import save, save_copy, save_text, writing
from onnxhone.options import DECLARED, Options
from onnxhone.pipeline.job import Job
from onnxhone.pipeline.outputs.claims import shelve_reports
from onnxhone.pipeline.outputs.clearing import make_way
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.watching import Reads, watching
from onnxhone.precision.variants import VARIANTS
from onnxhone.report.files import write_reports
from onnxhone.whole.opening import open_job
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.executors.task import ModelTask
from onnxhone.zoo.index import Index
from onnxhone.zoo.keys import Table
from onnxhone.zoo.listings import walk
from onnxhone.zoo.presets import ORIGINAL
from onnxhone.zoo.records import Figures, Record, Used, record_path
from onnxhone.zoo.versions import packages_behind

REPORTS = "reports"


def _copy(entry: Entry) -> Path:
    model = load(entry.model)
    if entry.is_in_place:
        return entry.output
    path = hub.local_path(entry.model)
    make_way(path, entry.output, entry.model, Shelf(entry.output.parent), verified=True, lossless=True)
    if len(source_files(model)) > 1:  # Under its own name, one model's data file could replace another's.
        save(model, entry.output, external_data=True)
    else:
        save_copy(path, entry.output)
    return entry.output


class _Maker:
    """Keeps one job, with its samples, answers and simplified model, for as long as the entries can share it."""

    def __init__(self, task: ModelTask) -> None:
        self._home = task.home
        self._reads = Reads()
        self._used: Used = {}
        self._job: Job | None = None
        self._shared: Table = {}

    def _job_for(self, entry: Entry, options: Options) -> Job:
        shared = {key: value for key, value in entry.options.items() if not DECLARED[key].per_variant}
        if self._job is not None and shared == self._shared:
            self._job = self._job.varied(options)
        else:
            self._job = None  # Free its memory first.
            with watching(self._reads):
                job = open_job(entry.model, options)
            self._job, self._shared, self._used = job, shared, self._used_by(job, entry)
        return self._job

    def _used_by(self, job: Job, entry: Entry) -> Used:
        """Taken as soon as the samples are read, so that a change during the job is not missed."""
        reads, index = self._reads, Index(entry.folder, self._home)

        def spelt(paths: set[Path]) -> set[str]:
            inside = (path.relative_to(self._home) if path.is_relative_to(self._home) else path for path in paths)
            return {path.as_posix() for path in inside}

        names = {
            "files": spelt(reads.files),
            "folders": spelt(reads.folders),
            "suspected": spelt({path for path in reads.suspected - reads.files if path != entry.folder}),
            "packages": packages_behind(reads.libraries),
            "runtimes": {target.name for target in job.targets if target.child or target.device},
        }
        return {kind: {name: index.state(kind, name) for name in sorted(found)} for kind, found in names.items()}

    def _variant(self, entry: Entry) -> tuple[Path, Figures]:
        job, variant = self._job_for(entry, Options(**entry.options)), VARIANTS[entry.base]
        job.refuse_impossible(variant, entry.output)
        shelf, stem = Shelf(entry.output.parent), entry.folder / REPORTS / str(entry.path).removesuffix(".onnx")
        made = job.make(variant, entry.output, shelf)
        if shelf.is_used:
            shelve_reports(stem, shelf)
        write_reports(job.summary([made]), stem)
        figures = Figures(
            made.verdict, made.size_bytes, made.size, made.speedup, made.agreement, made.reason, list(made.notes)
        )
        return made.path, figures

    def make(self, entry: Entry, fingerprint: str) -> Figures:
        with writing(entry.output):
            entry.output.parent.mkdir(parents=True, exist_ok=True)
        path, figures = (_copy(entry), None) if entry.base == ORIGINAL else self._variant(entry)
        files = (
            [file for _, found in walk(path.resolve()) for file in found] if path.is_dir() else source_files(load(path))
        )
        figures = figures or Figures(ORIGINAL, sum(file.stat().st_size for file in files))
        digests = {os.path.relpath(file, entry.output.parent.resolve()): file_digest(file) for file in files}
        used = {} if entry.base == ORIGINAL else self._used
        save_text(Record(fingerprint, digests, figures, used).to_json(), record_path(entry))
        return figures


def make_all(task: ModelTask) -> Iterator[Figures | OnnxhoneError]:
    """What became of each entry, in order."""
    maker = _Maker(task)
    for entry, fingerprint in task.entries:
        try:
            yield maker.make(entry, fingerprint)
        except OnnxhoneError as error:
            yield OnnxhoneError(error.cause, error.hint)
