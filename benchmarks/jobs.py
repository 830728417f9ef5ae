"""Each job as every tool does it: Python's arguments, in which {model}, {out}, {calib} and {test} are paths."""

from pathlib import Path

OURS, OURS_IN_PYTHON = "onnxhone", "onnxhone, Python"
Arguments = list[str]


def _ours(command: str, call: str) -> dict[str, Arguments]:
    program = f"import sys, onnxhone; model, out, calib, test = sys.argv[1:]; onnxhone.{call}"
    paths = [f"{{{name}}}" if name in call else "" for name in ("model", "out", "calib", "test")]
    return {OURS: ["-m", "onnxhone", *command.split()], OURS_IN_PYTHON: ["-c", program, *paths]}


def _unchecked(variant: str) -> dict[str, Arguments]:
    return _ours(
        f"convert {{model}} {{out}} --to {variant} --no-check", f"convert(model, out, {variant!r}, check=False)"
    )


def _peer(function: str, rest: str = "{out}") -> Arguments:
    return [str(Path(__file__).with_name("peers.py")), function, "{model}", *rest.split()]


# Ours skip their check where the peers have none, except in build, which is the default job.
JOBS: dict[str, dict[str, Arguments]] = {
    "inspect": {
        **_ours("inspect {model}", "inspect(model)"),
        "onnxslim": ["-m", "onnxslim", "{model}", "--inspect"],
    },
    "slim": {
        **_ours("slim {model} {out} --no-model-check", "slim(model, out, model_check=False)"),
        "onnxslim": ["-m", "onnxslim", "{model}", "{out}"],
        "onnxsim": ["-m", "onnxsim", "{model}", "{out}"],
        "onnxscript": _peer("onnxscript"),
    },
    "fp16": {**_unchecked("fp16"), "onnxconverter-common": _peer("half")},
    "dynamic": {**_unchecked("int8-dynamic"), "quantize_dynamic": _peer("dynamic")},
    "int4": {**_unchecked("int4-weights"), "MatMulNBitsQuantizer": _peer("four_bits")},
    "static": {
        **_ours(
            "convert {model} {out} --to int8-static --data {calib} --no-search --no-check",
            "convert(model, out, 'int8-static', calib, search=False, check=False)",
        ),
        "quantize_static": _peer("static", "{out} {calib}"),
        "NNCF": _peer("nncf", "{out} {calib}"),
    },
    "build": {
        **_ours("build {model} -o {out}.d --data {calib}", "build(model, out + '.d', data=calib)"),
        "a script of peers": _peer("script", "{out} {calib}"),
    },
    "compare": {
        **_ours("compare {model} {model} --data {test}", "compare(model, model, data=test)"),
        "a loop": _peer("loop", "{model} {test}"),
    },
}
