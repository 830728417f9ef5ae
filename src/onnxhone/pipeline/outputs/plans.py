"""The plan beside a variant. Its receipt tells a later command whether the variant was verified and the plan edited."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.digests import digest_of
from onnxhone.model.io.load import Source
from onnxhone.model.io.save import save_text
from onnxhone.pipeline.outputs.destination import source_name
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.precision.plan import Plan

_RECEIPT, _SEAL = "receipt", "seal"


@dataclass(frozen=True)
class Receipt:
    source: str  # A hash of the original's path.
    size_bytes: int  # Of the variant's file, without its data file.
    verified: bool

    @classmethod
    def of(cls, source: Source, file: Path, folder: Path, verified: bool) -> "Receipt":
        real = source if isinstance(source, onnx.ModelProto) or hub.is_on_hub(source) else Path(source).resolve()
        return cls(digest_of(source_name(real, folder)), file.stat().st_size, verified)


class PlanFile:
    """What is at a plan's path now, if anything."""

    def __init__(self, variant: Path) -> None:
        self._variant, self.path = variant, variant.with_name(f"{variant.stem}.plan.json")
        self._content: dict[str, Any] = {}
        self._receipt: Receipt | None = None
        self._is_edited = self.path.is_file()
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            content = json.loads(self.path.read_bytes())
            receipt = content.pop(_RECEIPT, {})
            self._content, self._is_edited = content, receipt.pop(_SEAL, None) != digest_of(content)
            self._receipt = Receipt(**receipt)

    def _outranks(self, new: Receipt) -> bool:
        """Whether the variant that is there is worth more than the new one, or is another model's."""
        if not (self.path.is_file() and self._variant.is_file()):
            return False
        if (old := self._receipt) is None:
            return not new.verified
        is_verified = old.verified and old.size_bytes == self._variant.stat().st_size
        return is_verified and not (new.verified and new.source == old.source)

    def _holds(self, plan: Plan) -> bool:
        with suppress(OnnxhoneError):
            return Plan.read(self.path) == plan
        return False

    def supersede(self, plan: Plan | None, receipt: Receipt, shelf: Shelf) -> None:
        """Before the variant is replaced: shelve what would be lost, and write the new plan, if there is one."""
        keeps_edits = self._is_edited and plan is not None and self._holds(plan)
        if self._outranks(receipt):
            shelf.keep(self._variant, "the earlier variant")
            shelf.keep(self.path, "its plan")
        elif self._is_edited and plan is not None and not keeps_edits:
            shelf.keep(self.path, "the earlier plan")
        if plan is not None:
            content = self._content if keeps_edits else plan.to_dict()
            sealed = asdict(receipt) | ({} if keeps_edits else {_SEAL: digest_of(content)})
            save_text(json.dumps(content | {_RECEIPT: sealed}, indent=1, ensure_ascii=False) + "\n", self.path)
