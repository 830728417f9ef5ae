"""Everything that a user can ask of a job. An option's flag, help, recipe key and scope all come from here."""

# ruff: noqa: RUF009  (The calls give fields.)

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol

from onnxhone import arguments as kinds
from onnxhone.arguments import Kind, Texts
from onnxhone.errors import OnnxhoneError, unknown_name


class DataReader(Protocol):
    def get_next(self) -> Mapping[str, Any] | None: ...


FilePath = str | os.PathLike[str]
Data = FilePath | Iterable[Any] | DataReader | Callable[[], Iterable[Any]]
Shapes = str | Sequence[str] | Mapping[str, Sequence[int]] | None
TaskChoice = str | Sequence[str] | Mapping[str, str] | Callable[[list[Any], list[Any]], float] | None


class Declaration(NamedTuple):
    group: str  # Of the command's help.
    kind: Kind
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    action: str = "store"  # "append" repeats the flag, and "extend" also takes several values after it.
    alias: str = ""
    off: str = ""  # The flag that turns off a switch which is on by default.
    per_variant: bool = False  # It bears on neither the samples, the original's answers nor the simplified model.


def _group(title: str, **shared: Any) -> Callable[..., Any]:
    def option(default: Any, kind: Kind, text: str, metavar: str | None = None, **details: Any) -> Any:
        return field(default=default, metadata={"": Declaration(title, kind, text, metavar, **shared | details)})

    return option


_samples, _verdict, _file = map(_group, ("samples", "verdict", "file"))
_precision = _group("precision", per_variant=True)


def check_block(size: int | None) -> None:
    if size not in (None, 0, 16, 32, 64, 128, 256):
        raise OnnxhoneError(f"a block of {size} weights is not possible", "use 16, 32, 64, 128, 256 or 0")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Those that a plan stores."""

    activation_type: str | None = _precision(
        None, kinds.TEXT, "of static layers (uint8, or int8 for ort-arm64)", choices=("uint8", "int8"))
    weight_type: str = _precision("int8", kinds.TEXT, "on integer kernels", choices=("int8", "uint8"))
    per_channel: bool = _precision(
        True, kinds.SWITCH, "one scale for each weight, not each channel", off="--per-tensor", alias="--per-channel")
    format: str = _precision("qdq", kinds.TEXT, "of static layers", choices=("qdq", "qoperator"))
    calibration: str | None = _precision(
        None, kinds.TEXT, "how activations' ranges are chosen (minmax, or mse where it measures better)",
        choices=("minmax", "percentile", "mse"))
    io_types: str = _file(
        "keep", kinds.TEXT, "the type of float inputs and outputs", choices=("keep", "fp16", "fp32"), per_variant=True)

    def __post_init__(self) -> None:
        for name, declared in DECLARED.items():
            if declared.choices and getattr(self, name, None) not in (*declared.choices, None):
                raise unknown_name(name.replace("_", " "), getattr(self, name), declared.choices)


@dataclass(frozen=True)
class Options(PlanOptions):
    """Each is the command line's flag of the same name, which `onnxhone convert --help` describes."""

    data: Data | None = _samples(
        None, kinds.PATHS, "samples: a folder or file of arrays, images, text or audio, or module.py:function", "PATH",
        action="append", alias="--calib-dir")
    test_data: Data | None = _samples(
        None, kinds.PATHS, "separate samples for the verdict; otherwise a quarter is held out", "PATH", action="append")
    calib_limit: int = _samples(256, kinds.WHOLE, "the most samples to draw", "N")
    seed: int = _samples(0, kinds.WHOLE, "of that draw", "N")
    preprocess: str | Sequence[str] | None = _samples(
        None, kinds.TEXTS,
        "for images: imagenet, clip, yolo, unit-rgb, raw-bgr, or a chain of steps; for a waveform: rate=16000", "STEPS")
    tokenizer: FilePath | None = _samples(None, kinds.PATH, "for text, if none comes with the model", "PATH")
    text_column: str | Sequence[str] | None = _samples(
        None, kinds.TEXTS, "the column of a table that holds the text, or two for pairs", "NAME[,NAME]")
    labels: FilePath | int | None = _samples(
        None, kinds.LABELS, "the true answers: class folders, a column of the table, COCO JSON or a table by file name",
        "folders|COLUMN|PATH")
    input_values: Mapping[str, Any] | Sequence[str] = _samples(
        (), kinds.CONSTANTS, "constant side inputs", "NAME=VALUE", action="extend")
    state: Mapping[str, str] | Sequence[str] = _samples(
        (), kinds.NAMED, "feed outputs back over ordered samples", "OUT=IN", action="extend")
    sample_shapes: Shapes = _samples(
        None, kinds.SHAPES, "size the samples of a dynamic model", "NAME:1,3,H,W", action="extend")

    target: Texts = _verdict("ort", kinds.TEXTS, "the runtime to ship to", "NAME", action="append")
    runtime_version: str | None = _verdict(
        None, kinds.TEXT, "the oldest version of the target's runtime that must load the file", "X.Y")
    providers: Texts = _verdict(
        (), kinds.TEXTS, "ONNX Runtime's providers to try before the CPU", "NAME", action="extend")
    custom_op_library: FilePath | Sequence[FilePath] = _verdict(
        (), kinds.PATHS, "a library of operators for ONNX Runtime", "PATH", action="append")
    threads: int = _verdict(1, kinds.WHOLE, "to tune for and to time the models with", "N")
    batch_size: int = _verdict(1, kinds.WHOLE, "samples at a time, to tune for, judge and time", "N")
    min_agreement: float = _verdict(0.99, kinds.NUMBER, "the share of the original's answers to keep", "SHARE")
    task: TaskChoice = _verdict(
        None, kinds.NAMED, "how outputs are read, such as classify, detect, rank or generate; worked out by default",
        "[OUTPUT=]TASK", action="append")
    check: bool = True  # Only `convert` may turn it off.

    input_shapes: Shapes = _file(
        None, kinds.SHAPES, "fix the inputs' shapes; -1 makes an axis dynamic, and 0 keeps it", "NAME:1,3,H,W",
        action="extend")
    opset: int | None = _file(None, kinds.WHOLE, "write this opset, and use only what it allows", "N")
    skip_padding: bool = _file(
        False, kinds.SWITCH, "the caller reads no output at a masked position, so leave zeros there and save the work")
    layout: str = _file(
        "same", kinds.TEXT, "the names of the files in an output folder: the input's, or that library's",
        choices=("same", "transformers.js"), per_variant=True)
    save_as_external_data: bool = _file(
        False, kinds.SWITCH, "put the weights in a data file, as happens anyway past 2 GB", per_variant=True)
    max_size: str | float | None = _file(
        None, kinds.TEXT, "ship the most faithful variant that is no larger", "15MB", per_variant=True)
    max_latency: str | float | None = _file(
        None, kinds.TEXT, "ship the most faithful variant that is no slower", "20ms", per_variant=True)

    exclude: Texts = _precision(
        (), kinds.TEXTS, "keep in fp32: operator types, or globs on node names", "PATTERN", action="extend")
    include: Texts = _precision((), kinds.TEXTS, "change only these", "PATTERN", action="extend")
    block_size: int | None = _precision(
        None, kinds.WHOLE, "weights that share a scale in int8-weights and int4-weights; 0 for a channel", "N")
    search: bool = _precision(
        True, kinds.SWITCH, "give every layer its first form, without measuring its effect", off="--no-search")
    time_limit: float | None = _precision(
        None, kinds.NUMBER, "stop searching after this long, and verify the best plan that holds", "SECONDS")
    plan: FilePath | None = _precision(None, kinds.PATH, "replay this plan, edited or not, and do not search", "FILE")
    # fmt: on

    def __post_init__(self) -> None:
        if not 0 < self.min_agreement <= 1:
            raise OnnxhoneError(f"--min-agreement cannot be {self.min_agreement}", "give a share, such as 0.99")
        for flag, value in (("--threads", self.threads), ("--batch-size", self.batch_size)):
            if value < 1:
                raise OnnxhoneError(f"{flag} cannot be {value}", "give 1 or more")
        if self.time_limit is not None and not self.time_limit >= 0:
            raise OnnxhoneError(f"--time-limit cannot be {self.time_limit}", "give seconds")
        super().__post_init__()
        check_block(self.block_size)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [member.name for member in fields(cls)]
        for name in keywords:
            if name not in known:
                raise unknown_name("option", name, known)
        return cls(**keywords)


DECLARED: dict[str, Declaration] = {member.name: member.metadata[""] for member in fields(Options) if member.metadata}
