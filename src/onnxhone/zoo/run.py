"""Bringing a zoo up to date: find what is left to do, and hand it to an executor."""

from collections.abc import Sequence
from pathlib import Path

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.executors.task import ModelTask
from onnxhone.zoo.index import Index
from onnxhone.zoo.keys import within
from onnxhone.zoo.recipe import Recipe
from onnxhone.zoo.records import Row, ZooResult, read_record


def _standing(entry: Entry, index: Index) -> Row:
    """Without a record nothing is hashed or downloaded, so that listing a new zoo is quick."""
    if isinstance(entry.model, Path) and not entry.model.exists():
        return Row.of(entry, "error", OnnxhoneError(f"there is no file {entry.model}", "check its path in the recipe"))
    record = read_record(entry)
    try:
        if record is not None and record.holds(entry, index):
            return Row.of(entry, "up to date", record.figures)
    except OnnxhoneError as error:
        return Row.of(entry, "error", error)
    return Row.of(entry, "to build")


class Zoo:
    def __init__(self, recipe: Recipe, entries: Sequence[Entry]) -> None:
        """Look at where these of the recipe's entries stand, writing nothing."""
        self._recipe, self._entries = recipe, entries
        self._index = Index(recipe.output, recipe.path.parent)
        self._rows = {entry.path: _standing(entry, self._index) for entry in entries}
        # A faulty option stops the run before any work. Those of a finished entry are known to be good.
        for entry in (entry for entry in entries if self._rows[entry.path].figures is None):
            from onnxhone.zoo.inputs import check_options

            with within(f"{recipe.path.name}: {entry.title}"):
                check_options(entry, recipe.labels)

    @property
    def result(self) -> ZooResult:
        return ZooResult(self._recipe.output, list(self._rows.values()))

    def _tasks(self) -> list[ModelTask]:
        by_model: dict[Path | str, list[tuple[Entry, str]]] = {}
        for entry in self._entries:
            if self._rows[entry.path].status == "to build":
                try:
                    fingerprint = self._index.fingerprint(entry)
                except OnnxhoneError as error:
                    self._rows[entry.path] = Row.of(entry, "error", error)
                else:
                    by_model.setdefault(entry.model, []).append((entry, fingerprint))
        return [ModelTask(work, _stored_bytes(model), self._recipe.path.parent) for model, work in by_model.items()]

    def build(self, jobs: int, scheduler: str | None) -> None:
        if tasks := self._tasks():
            from onnxhone.zoo.executors.cluster import run_on_cluster
            from onnxhone.zoo.executors.local import run_locally

            try:
                outcomes = run_on_cluster(tasks, scheduler) if scheduler else run_locally(tasks, jobs)
            finally:
                self._index.save()
            for task, found in zip(tasks, outcomes, strict=True):
                for (entry, _), outcome in zip(task.entries, found, strict=True):
                    failed = isinstance(outcome, OnnxhoneError)
                    self._rows[entry.path] = Row.of(entry, "error" if failed else "built", outcome)
            self._index.look_again()
            for entry in self._entries:  # This indexes the new files too, for the next run's sake.
                row = _standing(entry, self._index)
                if row.figures is not None and self._rows[entry.path].error:  # Done before its worker was lost.
                    self._rows[entry.path] = Row.of(entry, "built", row.figures)
        self._index.save()


def _stored_bytes(model: hub.Location) -> int:
    from onnxhone.zoo.inputs import model_files

    return sum(file.stat().st_size for file in model_files(model))
