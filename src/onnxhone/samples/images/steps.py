"""The grammar of --preprocess: presets and steps, each written NAME or NAME=ARGUMENT,ARGUMENT."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxhone.errors import OnnxhoneError, unknown_name

Size = tuple[int, int]  # Height and width, as in the model's input.

# Pillow's, in the order of their codes, and then OpenCV's, which does not antialias.
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming", "linear")
_SIDES = ("centre", "top-left")
_SPELLINGS = {"gray": "grey", "center": "centre"}


@dataclass(frozen=True)
class Syntax:
    group: str  # A step given with a preset replaces the preset's steps of the same group.
    usage: str = ""
    numbers: tuple[int, ...] = (0,)  # How many it may take. A size written HxW is two.
    words: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # Written KEY:NUMBER.


STEPS = {
    "resize": Syntax("size", "[=HxW,INTERPOLATION]", (0, 1, 2), INTERPOLATIONS),
    "resize-shortest": Syntax(
        "size", "[=N,max:N,crop:FRACTION,INTERPOLATION]", (0, 1, 2), INTERPOLATIONS, ("max", "crop")
    ),
    "resize-longest": Syntax("size", "[=N,INTERPOLATION]", (0, 1, 2), INTERPOLATIONS),
    "resize-height": Syntax("size", "[=N,INTERPOLATION]", (0, 1), INTERPOLATIONS),
    "multiple": Syntax("size", "=N[,INTERPOLATION]", (1,), INTERPOLATIONS),
    "crop": Syntax("size", "[=HxW]", (0, 1, 2)),
    "letterbox": Syntax(
        "size", "[=HxW,pad:N,stride:N,SIDE,INTERPOLATION]", (0, 1, 2), _SIDES + INTERPOLATIONS, ("pad", "stride")
    ),
    "rgb": Syntax("colour"),
    "bgr": Syntax("colour"),
    "grey": Syntax("colour"),
    "scale": Syntax("scale", "=NUMBER, such as scale=1/255", (1, 3)),
    "mean": Syntax("mean", "=NUMBER or mean=A,B,C", (1, 3)),
    "std": Syntax("std", "=NUMBER or std=A,B,C, without a zero", (1, 3)),
}
_SETTING_RANGES = {"max": (1, math.inf), "crop": (0.01, 1), "pad": (0, 255), "stride": (1, math.inf)}


@dataclass(frozen=True)
class NamedSteps:
    steps: str
    size: Size | None = None  # For a model that leaves it open.


PRESETS = {
    "imagenet": NamedSteps(
        "resize-shortest=crop:0.875 crop scale=1/255 mean=0.485,0.456,0.406 std=0.229,0.224,0.225", (224, 224)
    ),
    "clip": NamedSteps(
        "resize-shortest=bicubic crop scale=1/255"
        " mean=0.48145466,0.4578275,0.40821073 std=0.26862954,0.26130258,0.27577711",
        (224, 224),
    ),
    "yolo": NamedSteps("letterbox=pad:114 scale=1/255", (640, 640)),
    "unit-rgb": NamedSteps("rgb scale=1/255"),
    "raw-bgr": NamedSteps("bgr scale=1"),
}


@dataclass(frozen=True)
class Step:
    text: str
    name: str
    numbers: tuple[float, ...] = ()
    words: tuple[str, ...] = ()
    settings: dict[str, float] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return STEPS[self.name].group


def _number(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / (float(denominator) if slash else 1)


def _is_valid(step: Step) -> bool:
    syntax = STEPS[step.name]
    return (
        len(step.numbers) in syntax.numbers
        and all(map(math.isfinite, step.numbers))
        and (step.group != "size" or all(number >= 1 and number.is_integer() for number in step.numbers))
        and (step.name != "std" or all(step.numbers))
        and all(
            key in syntax.settings and _SETTING_RANGES[key][0] <= value <= _SETTING_RANGES[key][1]
            for key, value in step.settings.items()
        )
    )


def _step(text: str) -> Step:
    name, _, rest = text.partition("=")
    name = _SPELLINGS.get(name, name)
    if name not in STEPS:
        error = unknown_name("preprocessing step", name, [*STEPS, *PRESETS])
        raise OnnxhoneError(error.cause, f"{error.hint} (a step is written NAME or NAME=ARGUMENT,ARGUMENT)")
    syntax = STEPS[name]
    words = f"; its words are {', '.join(syntax.words)}" if syntax.words else ""
    malformed = OnnxhoneError(f"cannot read the preprocessing step {text!r}", f"write {name}{syntax.usage}{words}")
    numbers: list[float] = []
    chosen, settings = [], {}
    try:
        for argument in filter(None, rest.split(",")):
            key, colon, value = _SPELLINGS.get(argument, argument).partition(":")
            if colon:
                settings[key] = _number(value)
            elif key in syntax.words:
                chosen.append(key)
            else:
                numbers += map(_number, key.split("x"))
    except (ValueError, ZeroDivisionError):
        raise malformed from None
    step = Step(text, name, tuple(numbers), tuple(chosen), settings)
    if not _is_valid(step):
        raise malformed
    return step


def _words(chain: str | Sequence[str]) -> list[str]:
    text = re.sub(r"\s*([,=])\s*", r"\1", (chain if isinstance(chain, str) else " ".join(chain)).lower())
    names = "|".join([*STEPS, *PRESETS, "gray"])
    return re.sub(rf",(?=({names})([=,\s]|$))", " ", text).split()  # A comma may separate steps too.


def parse(chain: str | Sequence[str]) -> tuple[list[Step], Size | None]:
    """The steps, with any preset spelt out, and that preset's usual size."""
    words = _words(chain)
    presets = [word for word in words if word in PRESETS]
    if len(presets) > 1:
        raise OnnxhoneError(f"--preprocess names several presets: {', '.join(presets)}", "keep one, and add steps")
    own = [_step(word) for word in words if word not in PRESETS]
    if sum(step.group == "colour" for step in own) > 1:
        raise OnnxhoneError("--preprocess names several channel orders", "keep one of rgb, bgr and grey")
    if not presets:
        return own, None
    preset = PRESETS[presets[0]]
    usual = [_step(word) for word in _words(preset.steps)]
    steps = []
    for group in dict.fromkeys(step.group for step in usual):
        steps += [step for step in own if step.group == group] or [step for step in usual if step.group == group]
    return steps + [step for step in own if step not in steps], preset.size
