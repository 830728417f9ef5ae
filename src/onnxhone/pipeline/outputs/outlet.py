"""Where a job's variants go: each to a file, with its plan beside it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import Source
from onnxhone.model.io.save import Draft
from onnxhone.options import Options
from onnxhone.pipeline.outputs.claims import Claim, owner_name
from onnxhone.pipeline.outputs.clearing import make_way
from onnxhone.pipeline.outputs.destination import refuse_destination
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.results import VariantResult
from onnxhone.precision.variants import Variant

ONLY_GRAPH = "model"

Drafts = Mapping[str, Draft]  # By each graph's role.


class Outlet:
    def __init__(self, source: Source, export: object = None) -> None:
        """`source` is the model as the user named it. Its `export`, if it needed one, lasts as long as this does."""
        self._export = export
        self.source, is_proto = source, isinstance(source, onnx.ModelProto)
        self.name = "the model" if is_proto else str(source)
        self.stem = "model" if is_proto else Path(self.name).stem

    def path_in(self, folder: Path, variant: Variant) -> Path:
        """In a build."""
        return folder / f"{self.stem}.{variant.name}.onnx"

    def claim(self, folder: Path, model: ir.Model) -> Claim:
        return Claim(folder, self.stem, owner_name(self.source, model, folder))

    def refuse(self, variant: Variant, output: Path, model: ir.Model, options: Options) -> None:
        if options.layout != Options.layout:
            raise OnnxhoneError("--layout names the files of a folder", "pass the model's folder, or leave it out")
        refuse_destination(output, self.source, model)

    @contextmanager
    def drafts(self, variant: Variant, output: Path, options: Options) -> Iterator[Drafts]:
        with Draft(output) as draft:
            yield {ONLY_GRAPH: draft}

    def publish(
        self, drafts: Drafts, result: VariantResult, shelf: Shelf, lossless: bool, options: Options
    ) -> Path | None:
        """Give the drafts the result's path. Returns the plan's."""
        draft, path, verified = drafts[ONLY_GRAPH], result.path, result.is_verified
        plan_path = make_way(
            draft.path, path, self.source, shelf, verified=verified, lossless=lossless, plan=result.plan
        )
        draft.publish(path.parent)
        return plan_path
