"""Every variant of every model in a recipe. It is apart from `build`, which is slow to import."""

import os
from pathlib import Path
from typing import Any

from onnxhone.arguments import Texts, listed
from onnxhone.errors import OnnxhoneError
from onnxhone.zoo.entries import selected
from onnxhone.zoo.recipe import read_recipe
from onnxhone.zoo.records import ZooResult
from onnxhone.zoo.run import Zoo


def build_zoo(
    recipe: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    only: Texts = (),
    dry_run: bool = False,
    **overrides: Any,
) -> ZooResult:
    if jobs is not None and jobs < 1:
        raise OnnxhoneError(f"--jobs cannot be {jobs}", "give 1 or more")
    if jobs is not None and scheduler is not None:
        raise OnnxhoneError("--jobs does not apply to a cluster", "leave it out: each worker runs a job per thread")
    read = read_recipe(Path(recipe), None if output is None else Path(output), overrides)
    zoo = Zoo(read, selected(read.entries, listed(only)))
    if not dry_run:
        zoo.build(jobs or 1, scheduler)
    return zoo.result
