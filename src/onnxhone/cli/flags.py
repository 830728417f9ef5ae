"""The flags that the commands share. Each sets the field of `Options` with the same name, and only if it is given."""

import argparse
from typing import Any

from onnxhone.arguments import SWITCH
from onnxhone.options import DECLARED, Options

MODEL_HELP = "an .onnx file, a whole model's folder, or either on the hub as hf://OWNER/REPO[@REV][/FILE]"


def _declare(group: argparse._ArgumentGroup, name: str) -> None:
    option, default, flag = DECLARED[name], getattr(Options, name), f"--{name.replace('_', '-')}"
    if option.kind is not SWITCH:
        text = (
            option.help + f" ({default})" * (default not in (None, ())) + "; repeatable" * (option.action == "append")
        )
        details: dict[str, Any] = {"type": option.kind.parse, "choices": option.choices, "metavar": option.metavar}
        details |= {"action": option.action, "nargs": "+" if option.action == "extend" else None}
        group.add_argument(flag, *option.alias.split(), help=text, **details)
        return
    group.add_argument(option.off or flag, dest=name, action="store_const", const=not default, help=option.help)
    if option.alias:
        group.add_argument(option.alias, dest=name, action="store_true", help=f"the default, against {option.off}")


def declare_options(parser: argparse.ArgumentParser, *titles: str) -> None:
    """These groups of flags, or all of them."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    for title in titles or ("samples", "verdict", "file", "precision"):
        group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for name in (name for name, option in DECLARED.items() if option.group == title):
            _declare(group, name)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in DECLARED}
