"""Simplify a model without changing its answers."""

import argparse
import sys
import time
from pathlib import Path

from onnxhone.cli.outcome import FAILED_CHECK
from onnxhone.cli.startup import without_collection
from onnxhone.errors import OnnxhoneError
from onnxhone.report.figures import printable


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL [OUT]", help="without OUT nothing is written")
    add("--input-shapes", nargs="+", metavar="NAME:SHAPE", help="set input shapes, as x:1,3,224,224; -1 is dynamic")
    add("--inputs", nargs="+", metavar="NAME[:TYPE]", help="cut the graph so that it starts at these tensors")
    add("--outputs", nargs="+", metavar="NAME[:TYPE]", help="cut the graph so that it ends at these tensors")
    add("--dtype", choices=("fp16", "fp32"), help="convert the floats, those of the inputs and outputs too")
    add("--opset", type=int, metavar="N", help="convert to this opset first; later ones have more fused operators")
    add("--no-shape-infer", action="store_true", help="do not write the shapes of the intermediate tensors")
    add("--skip-optimizations", nargs="+", metavar="NAME", help="leave out groups of rules, such as constant_folding")
    add("--skip-fusion-patterns", nargs="+", metavar="NAME", help="leave out rules, by our names or onnxslim's")
    add("--size-threshold", type=int, metavar="BYTES", help="fold no constant that is larger")
    add("--save-as-external-data", action="store_true", help="write the weights to a file of their own")
    check = "run the result against the original (the default)"
    add("--model-check", action=argparse.BooleanOptionalAction, default=True, help=check)
    add("--model-check-inputs", nargs="+", metavar="NAME:SHAPE|NAME:FILE.npy", help="what to run the check on")
    add("--inspect", action="store_true", help="only show the models side by side")
    add("--dump-to-disk", action="store_true", help="list each node's type and shape in a CSV file")
    add("--verbose", action="store_true", help="show how often each rule applied")


@without_collection()
def run(arguments: argparse.Namespace) -> int:
    from onnxhone.api.slim import Keywords, inspect_models, slim_model
    from onnxhone.model.io.save import stored_size
    from onnxhone.report.summary import Summary, side_by_side
    from onnxhone.simplify import CheckFailed

    if arguments.inspect:
        print(inspect_models(arguments.models, arguments.dump_to_disk))
        return 0
    source, *outputs = arguments.models
    if len(outputs) > 1:
        raise OnnxhoneError("slim takes one model and one output", "to show several side by side, add --inspect")
    started = time.perf_counter()
    options: Keywords = {name: getattr(arguments, name) for name in Keywords.__annotations__}  # type: ignore[assignment]
    try:
        result = slim_model(source, outputs[0] if outputs else None, arguments.model_check, options)
        size = result.save(outputs[0], arguments.save_as_external_data) if outputs else None
    except CheckFailed as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return FAILED_CHECK
    title = Path(outputs[0]).name if outputs else "simplified"
    after = Summary.of(title, result.model, size or stored_size(result.model, False, result.is_sparse))
    print(side_by_side([result.before, after]))
    verdict = "same outputs as the original" if result.stats.checked else "not checked"
    verdict += " (before the conversion to fp16)" if result.stats.checked and arguments.dtype == "fp16" else ""
    written = f"wrote {outputs[0]}" if outputs else "no OUT was given, so nothing was written"
    print(printable(f"\n{verdict}; {written} ({time.perf_counter() - started:.1f} s)"))
    return 0
