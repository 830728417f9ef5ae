"""Write one verified variant of a model."""

import argparse

from onnxhone.cli.flags import MODEL_HELP, declare_options, given_options
from onnxhone.cli.outcome import show
from onnxhone.cli.startup import without_collection
from onnxhone.options import Options
from onnxhone.precision.variants import VARIANTS


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("output", help="the file to write, or the folder for a whole model")
    parser.add_argument("--to", default="int8", metavar="VARIANT", help=f"one of {', '.join(VARIANTS)} (int8)")
    parser.add_argument("--no-check", action="store_false", dest="check", help="skip the verdict")
    declare_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with without_collection():
        from onnxhone.api.convert import convert_job

    options = Options(**given_options(arguments), check=arguments.check)
    return show(convert_job(arguments.model, arguments.output, arguments.to, options), arguments)
