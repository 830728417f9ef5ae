"""Write a model's variants, verify each, and say which to ship; or do so for every model in a recipe."""

import argparse

from onnxhone.cli.flags import MODEL_HELP, declare_options, given_options
from onnxhone.cli.outcome import COULD_NOT_RUN, FAILED_CHECK, show
from onnxhone.cli.startup import without_collection
from onnxhone.errors import OnnxhoneError

_FOR_RECIPES = ("jobs", "scheduler", "only", "dry_run")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=f"{MODEL_HELP}; or a .toml recipe that flags override")
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder to write to (out)")
    parser.add_argument("--variants", help="as for convert --to, with commas (slim,fp16,int8)")
    declare_options(parser)
    recipes = parser.add_argument_group("recipes", argument_default=argparse.SUPPRESS)
    recipes.add_argument("--jobs", type=int, metavar="N", help="the most models to build at once (1)")
    recipes.add_argument("--scheduler", metavar="ADDRESS", help="build on this Dask cluster")
    recipes.add_argument(
        "--only", action="append", metavar="NAME", help="a model, a variant or MODEL:VARIANT, or a glob; repeatable"
    )
    recipes.add_argument("--dry-run", action="store_true", help="list what is done and what is left; build nothing")
    recipes.add_argument("--markdown", action="store_true", help="print the table for a model card")


def _run_recipe(arguments: argparse.Namespace) -> int:
    from onnxhone.api.zoo import build_zoo
    from onnxhone.zoo import report

    if arguments.json and "markdown" in arguments:
        raise OnnxhoneError("--json and --markdown both print the result", "give one of them")
    flags = {name: getattr(arguments, name) for name in _FOR_RECIPES if name in arguments}
    result = build_zoo(
        arguments.model, arguments.output, variants=arguments.variants, **flags, **given_options(arguments)
    )
    if arguments.json:
        print(report.zoo_json(result), end="")
    elif "markdown" in arguments:
        print(report.zoo_markdown(result), end="")
    else:
        report.print_zoo(result)
    report.print_problems(result)
    if result.ok or "dry_run" in arguments:
        return 0
    return COULD_NOT_RUN if any(row.error for row in result.variants) else FAILED_CHECK


def run(arguments: argparse.Namespace) -> int:
    from onnxhone.zoo.recipe import is_recipe

    if is_recipe(arguments.model):
        return _run_recipe(arguments)
    for name in (*_FOR_RECIPES, "markdown"):
        if name in arguments:
            raise OnnxhoneError(f"--{name.replace('_', '-')} is for recipes", "leave it out, or give a .toml file")
    with without_collection():
        from onnxhone.api.build import build_model

    result = build_model(arguments.model, arguments.output, arguments.variants, **given_options(arguments))
    return show(result, arguments)
