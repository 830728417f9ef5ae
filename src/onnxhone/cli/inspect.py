"""Show what is in a model, or in several side by side."""

import argparse

from onnxhone.cli.flags import MODEL_HELP
from onnxhone.cli.startup import without_collection


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        metavar="NAME",
        help="list what this runtime would reject or run slowly; repeatable",
    )
    parser.add_argument(
        "--sample-shapes",
        action="extend",
        nargs="+",
        metavar="NAME:1,3,H,W",
        help="count a dynamic model's multiply-adds at these shapes",
    )


@without_collection()
def run(arguments: argparse.Namespace) -> int:
    from onnxhone.api.inspect import inspect
    from onnxhone.report.inspection import inspection_json, inspection_text

    found = inspect(*arguments.models, sample_shapes=arguments.sample_shapes, target=arguments.target)
    print(inspection_json(found) if arguments.json else inspection_text(found) + "\n", end="")
    return 0
