"""ONNX Runtime's errors, without what only its makers can use."""

import re
from collections.abc import Callable

_PLACE = r"(?<!\S)(?:[A-Z]:)?[\w./\\+-]+\.(?:cc|cpp|cu|hpp|h):\d+:? "
# A function as GCC spells it, or else its bare name, as MSVC and some of the runtime's macros give it.
_SIGNATURE = r"(?:[^\s(]+ ){0,4}?[^\s(]*::[^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?:::<lambda.*?\)>)*"
_FUNCTION = rf"(?:{_SIGNATURE}(?: \[with .*?\](?= |$))?|\S+)"


def _condition(found: re.Match[str]) -> str:
    """What was checked is kept only where no sentence follows it."""
    return f"it requires {found[1]}" if found[1] and not found.string[found.end() :].strip() else ""


_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"\x1b\[[\d;]*m", ""),  # The colours of its log, and then the start of each of the log's lines.
    (r"\d{4}-\d\d-\d\d \S+ \[\w:onnxruntime:[^\]]*\]", ""),
    (r"\s+", " "),
    (rf"({_PLACE}\S*?::(\w+)(?:<[^(]*>)?::\2\(const onnxruntime::OpKernelInfo)", r"in \2 node: \1"),
    (rf"{_PLACE}{_FUNCTION} ?(?:((?:(?!{_PLACE}).)*?) was false\. ?)?", _condition),
    (r"\[ONNXRuntimeError\] : \d+ : \w+ : ", ""),
    (r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:", r"in \1 node '\2':"),
    (r'In Node, \("(.*?)", (\S+), .*? , Error', r"in \2 node '\1':"),
    (r"Node \((.*?)\) Op \((\S+)\) \[\w+Error\]", r"in \2 node '\1':"),
    (r" (?:with name )?''(?=:|$)", ""),
    (r"Load model from .*? failed:|Exception during initialization:|Fatal error:|This is an invalid model\.", ""),
    (r"ONNX Runtime only \*guarantees\* .*? (Opset \d+) is under .*? compatibility\.", r"\1 is too new."),
    (r"Please fix either the inputs/outputs or the model\.| ; GPU=.*", ""),
    (r"(?<!\w)%(?:s|z?[du])\b", "?"),  # Some messages were never filled in.
)


def readable(error: Exception | str) -> str:
    text = str(error)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())
