"""Judge any tool's output against its original."""

import argparse

from onnxhone.cli.flags import MODEL_HELP, declare_options, given_options
from onnxhone.cli.outcome import FAILED_CHECK
from onnxhone.cli.startup import without_collection


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", help=MODEL_HELP)
    parser.add_argument("others", nargs="+", metavar="other", help="models that should give its answers")
    parser.add_argument("--layers", action="store_true", help="show in which layers the error arises")
    declare_options(parser, "samples", "verdict")


def run(arguments: argparse.Namespace) -> int:
    with without_collection():
        from onnxhone.api.compare import compare
        from onnxhone.report.comparison import comparison_json, comparison_text

    result = compare(arguments.original, *arguments.others, layers=arguments.layers, **given_options(arguments))
    print(comparison_json(result) if arguments.json else comparison_text(result) + "\n", end="")
    return 0 if result.ok else FAILED_CHECK
