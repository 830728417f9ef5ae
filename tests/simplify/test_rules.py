import re
from pathlib import Path

import onnx
import pytest
from graphs import operators, parse, simplified

from onnxhone.simplify.catalogue import markdown
from onnxhone.simplify.driver import STEPS
from onnxhone.simplify.registry import RULES
from onnxhone.simplify.skipping import groups, resolve

LINES = Path(__file__).with_name("rule_cases.txt").read_text().splitlines()
CASES = {
    number: [part.strip() for part in line.split("|")] for number, line in enumerate(LINES, 1) if line[:1].isalpha()
}


def model_of(signature: str, constants: str, nodes: str, opset: int) -> onnx.ModelProto:
    declared = [constants] if constants else []

    def declare(match: re.Match[str]) -> str:
        kind = {"f": "float", "i": "int64", "v": f"int64[{match[2].count(',') + 1}]"}[match[1]]
        declared.append(f"{kind} literal{len(declared)} = {{{match[2]}}}")
        return f"literal{len(declared) - 1}"

    nodes = re.sub(r"\b([fiv])\(([-\d.,e]+)\)", declare, nodes)
    return parse(signature, nodes, ", ".join(declared), opset)


@pytest.mark.parametrize("line", CASES, ids=lambda line: f"{CASES[line][0]} line {line}")
def test_rule(line: int) -> None:
    title, signature, constants, nodes, expected = CASES[line]
    name, _, opset = title.partition(" @")
    assert name in RULES or name in STEPS
    result, stats = simplified(model_of(signature, constants, nodes, int(opset or 17)), also=[name])
    if expected == "declines":
        assert name not in stats.rewrites
    else:
        assert name in stats.rewrites
        assert sorted(operators(result.graph)) == sorted(expected.split())


def test_every_rule_has_a_case() -> None:
    assert {case[0].split()[0] for case in CASES.values()} - set(STEPS) == set(RULES)


def test_every_alias_names_a_rule() -> None:
    assert resolve(groups()) == {*RULES, *STEPS}


def test_the_catalogue_is_current() -> None:
    assert (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8") == markdown()
