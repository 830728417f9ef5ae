"""The last step before a draft gets its name."""

from pathlib import Path

from onnxhone.model.io.load import Source
from onnxhone.pipeline.outputs.destination import holds_source
from onnxhone.pipeline.outputs.plans import PlanFile, Receipt
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.precision.plan import Plan


def make_way(
    draft: Path, path: Path, source: Source, shelf: Shelf, *, verified: bool, lossless: bool, plan: Plan | None = None
) -> Path | None:
    """Shelve what would be lost at `path`, and write the plan. Returns where that is.

    A `lossless` draft has been shown to do all that its source does.
    """
    if not lossless and holds_source(path, source):
        shelf.keep(path, "the original")
    beside = PlanFile(path)
    beside.supersede(plan, Receipt.of(source, draft, path.parent, verified), shelf)
    return beside.path if plan else None
