"""Everything that a user can ask of a job, whether by flag, keyword or recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.measure.roles import TaskChoice
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.precision.plan import Form, Settings
from onnxhone.samples.dataset import Data, DataOptions

VARIANTS = ("slim", "fp16", "int8", "int8-static", "int8-dynamic", "int8-weights", "int4-weights", "fp32")
DEFAULT_VARIANTS = ("slim", "fp16", "int8")

FilePath = str | os.PathLike[str]
Shapes = str | Sequence[str] | Mapping[str, Sequence[int]] | None


def variant_names(variants: Texts) -> list[str]:
    names = names_in(variants)
    for name in names or [""]:
        if name not in VARIANTS:
            raise unknown_name("variant", name, VARIANTS)
    return names


@dataclass(frozen=True)
class Options:
    """Each is the command line's flag of the same name, which `onnxhone convert --help` describes."""

    data: Data | None = None
    test_data: Data | None = None
    calib_limit: int = 256
    seed: int = 0
    preprocess: str | Sequence[str] | None = None
    tokenizer: FilePath | None = None
    text_column: str | Sequence[str] | None = None
    input_values: Mapping[str, Any] | Sequence[str] = ()
    state: Mapping[str, str] | Sequence[str] = ()
    sample_shapes: Shapes = None

    target: Texts = "ort"
    providers: Texts = ()
    custom_op_library: FilePath | Sequence[FilePath] = ()
    threads: int = 1
    min_agreement: float = 0.99
    task: TaskChoice = None
    check: bool = True

    input_shapes: Shapes = None
    opset: int | None = None
    io_types: str = "keep"
    save_as_external_data: bool = False

    exclude: Texts = ()
    include: Texts = ()
    activation_type: str = "uint8"
    weight_type: str = "int8"
    per_channel: bool = True
    format: str = "qdq"
    calibration: str | None = None
    block_size: int | None = None
    search: bool = True
    time_limit: float | None = None
    plan: FilePath | None = None

    def __post_init__(self) -> None:
        if not 0 < self.min_agreement <= 1:
            raise OnnxhoneError(f"--min-agreement cannot be {self.min_agreement}", "give a share, such as 0.99")
        if self.threads < 1:
            raise OnnxhoneError(f"--threads cannot be {self.threads}", "give 1 or more")
        if self.time_limit is not None and not self.time_limit >= 0:
            raise OnnxhoneError(f"--time-limit cannot be {self.time_limit}", "give seconds")
        self.settings()
        Form("int4-weights", self.block_size or 0)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [member.name for member in fields(cls)]
        for name in keywords:
            if name not in known:
                raise unknown_name("option", name, known)
        return cls(**keywords)

    def _shared_with(self, other: type[Settings | DataOptions]) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(other) if hasattr(self, member.name)}

    def settings(self) -> Settings:
        # Without a search, rounding is most of the job's time.
        given = {name: value for name, value in self._shared_with(Settings).items() if value is not None}
        return Settings(**given, compensation_span=768 if self.search else 128)

    def data_options(self) -> DataOptions:
        return replace(DataOptions(**self._shared_with(DataOptions)), sample_shapes=parse_shapes(self.sample_shapes))
