"""The flags that the commands share. Each sets the field of `Options` with the same name, and only if it is given."""

import argparse
from typing import Any

_MANY: dict[str, Any] = {"action": "extend", "nargs": "+"}
_AGAIN: dict[str, Any] = {"action": "append"}

_GROUPS: dict[str, list[tuple[str, str, dict[str, Any]]]] = {
    "samples": [
        (
            "--data --calib-dir",
            "samples: a folder or file of arrays, images, text or audio, or module.py:function; repeatable",
            {**_AGAIN, "metavar": "PATH"},
        ),
        (
            "--test-data",
            "separate samples for the verdict; otherwise a quarter is held out",
            {**_AGAIN, "metavar": "PATH"},
        ),
        ("--calib-limit", "the most samples to draw (256)", {"type": int, "metavar": "N"}),
        ("--seed", "of that draw (0)", {"type": int, "metavar": "N"}),
        (
            "--preprocess",
            "for images: imagenet, clip, yolo, unit-rgb, raw-bgr, or a chain of steps; for a waveform: rate=16000",
            {"metavar": "STEPS"},
        ),
        ("--tokenizer", "for text, if none comes with the model", {"metavar": "PATH"}),
        ("--text-column", "the column of a table that holds the text, or two for pairs", {"metavar": "NAME[,NAME]"}),
        ("--input-values", "constant side inputs", {**_MANY, "metavar": "NAME=VALUE"}),
        ("--state", "feed outputs back over ordered samples", {**_MANY, "metavar": "OUT=IN"}),
        ("--sample-shapes", "size the samples of a dynamic model", {**_MANY, "metavar": "NAME:1,3,H,W"}),
    ],
    "verdict": [
        ("--min-agreement", "the share of the original's answers to keep (0.99)", {"type": float, "metavar": "SHARE"}),
        (
            "--task",
            "classify, multilabel, detect, keypoints, segment, text, embed or tensor; worked out by default",
            {**_AGAIN, "metavar": "[OUTPUT=]TASK"},
        ),
        ("--target", "the runtime to ship to (ort); repeatable", {**_AGAIN, "metavar": "NAME"}),
        ("--providers", "ONNX Runtime's providers to try before the CPU", {**_MANY, "metavar": "NAME"}),
        ("--custom-op-library", "a library of operators for ONNX Runtime; repeatable", {**_AGAIN, "metavar": "PATH"}),
        ("--threads", "to time the models with (1)", {"type": int, "metavar": "N"}),
    ],
    "file": [
        (
            "--input-shapes",
            "fix the inputs' shapes; -1 makes an axis dynamic, and 0 keeps it",
            {**_MANY, "metavar": "NAME:1,3,H,W"},
        ),
        ("--opset", "write this opset, and use only what it allows", {"type": int, "metavar": "N"}),
        ("--io-types", "the type of float inputs and outputs (keep)", {"choices": ("keep", "fp16", "fp32")}),
        (
            "--save-as-external-data",
            "put the weights in a data file, as happens anyway past 2 GB",
            {"action": "store_true"},
        ),
    ],
    "precision": [
        ("--exclude", "keep in fp32: operator types, or globs on node names", {**_MANY, "metavar": "PATTERN"}),
        ("--include", "change only these", {**_MANY, "metavar": "PATTERN"}),
        ("--activation-type", "of static layers (uint8)", {"choices": ("uint8", "int8")}),
        ("--weight-type", "on integer kernels (int8)", {"choices": ("int8", "uint8")}),
        ("--per-channel", "a scale for each channel of a weight (the default)", {"action": "store_true"}),
        ("--per-tensor", "one scale for each weight", {"action": "store_false", "dest": "per_channel"}),
        ("--format", "of static layers (qdq)", {"choices": ("qdq", "qoperator")}),
        (
            "--calibration",
            "how activations' ranges are chosen (minmax, or mse where it measures better)",
            {"choices": ("minmax", "percentile", "mse")},
        ),
        (
            "--block-size",
            "weights that share a scale in int8-weights and int4-weights; 0 for a channel",
            {"type": int, "metavar": "N"},
        ),
        (
            "--no-search",
            "give every layer its first form, without measuring its effect",
            {"action": "store_false", "dest": "search"},
        ),
        (
            "--time-limit",
            "stop searching after this long, and verify the best plan so far",
            {"type": float, "metavar": "SECONDS"},
        ),
        ("--plan", "replay this plan, edited or not, instead of searching", {"metavar": "FILE"}),
    ],
}


def declare_options(parser: argparse.ArgumentParser, *groups: str) -> None:
    """These groups of flags, or all of them."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    names = []
    for title in groups or _GROUPS:
        group = parser.add_argument_group(title)
        for flags, text, details in _GROUPS[title]:
            names.append(group.add_argument(*flags.split(), help=text, default=argparse.SUPPRESS, **details).dest)
    parser.set_defaults(option_names=names)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in arguments.option_names}
