"""The keys of a recipe, the type that each takes, and which of them name files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxhone.arguments import PATH, PATHS, TEXT, WHOLE, Kind, is_label_file, is_list, is_table, is_text, is_whole
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.io.hub import is_on_hub
from onnxhone.options import DECLARED

Table = dict[str, Any]


def _is_axis(value: Any) -> bool:
    return bool(value) and (is_list(value, lambda item: is_text(item) or is_whole(item)) or is_table(value, is_table))


OPTIONS = {name: option.kind for name, option in DECLARED.items()}
VARIANT = {**OPTIONS, "base": TEXT, "path": TEXT}
AXIS_VALUE = {
    **OPTIONS,
    "model": PATH,
    "depends_on": PATHS,
    **dict.fromkeys(("name", "path", "preset"), TEXT),
    "variants": Kind(
        'a list of labels, such as ["slim", "int8"]',
        lambda value: bool(value) and (is_text(value) or is_list(value, lambda v: is_text(v) or is_table(v))),
    ),
}
MODEL = {
    **AXIS_VALUE,
    "matrix": Kind('a table of lists, such as { size = ["s", "m"] }', lambda value: is_table(value, _is_axis)),
}
RECIPE = {
    "format_version": WHOLE,
    "output": PATH,
    "defaults": Kind("a table under [defaults]", is_table),
    "variants": Kind(
        "tables under [variants.LABEL]; the list of those to build goes under [defaults] or [[models]]",
        lambda value: is_table(value, is_table),
    ),
    "models": Kind("tables, each under its own [[models]]", lambda value: is_list(value, is_table)),
}


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say where an error is."""
    try:
        yield
    except OnnxhoneError as error:
        raise OnnxhoneError(f"{place}: {error.cause}", error.hint) from None


def check(table: Table, kinds: Mapping[str, Kind]) -> None:
    for key, value in table.items():
        if key not in kinds and key in RECIPE:
            raise OnnxhoneError(f"{key!r} does not belong here", "move it to the top, above the first [table]")
        if key not in kinds and key in MODEL and MODEL[key].fits(value):
            raise OnnxhoneError(f"{key!r} does not belong here", "move it under [defaults] or [[models]]")
        if key not in kinds:
            raise unknown_name("key", key, kinds)
        if not kinds[key].fits(value):
            raise OnnxhoneError(f"{key} cannot be {value!r:.60}", f"give {kinds[key].description}")


def plain(value: Any) -> Any:
    """A keyword's value as TOML would give it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def portable(text: str) -> str:
    """A path with forward slashes, so that a recipe from Windows works anywhere."""
    if not text.strip():
        raise OnnxhoneError("a path is empty", "give a file or a folder")
    if re.search(r"[\x00-\x1f]", text):
        raise OnnxhoneError(
            f"the path {text!r} holds a control character, since a backslash starts an escape in double quotes",
            "use forward slashes, or single quotes",
        )
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise OnnxhoneError(f"this locale cannot spell the path {text!r}", "set PYTHONUTF8=1") from None
    return text.replace("\\", "/")


def located(table: Table, folder: Path, fill: Callable[[str], str] = str) -> Table:
    """The table with every file that it names as an absolute Path, after `fill` has expanded any template."""

    def locate(value: Any) -> Any:
        if isinstance(value, list):
            return [locate(item) for item in value]
        text = portable(fill(value))
        return text if is_on_hub(text) else folder / os.path.expanduser(text)  # noqa: PTH111  It never raises.

    found = {key: locate(value) if key in MODEL and MODEL[key].names_files else value for key, value in table.items()}
    if is_label_file(table.get("labels")):
        found["labels"] = locate(table["labels"])
    if constants := table.get("input_values"):
        if not isinstance(constants, dict):
            from onnxhone.samples.feeder import assignments

            constants = assignments(constants, "input_values", "NAME=VALUE")
        found["input_values"] = {
            name: locate(value) if str(value).lower().endswith(".npy") else value for name, value in constants.items()
        }
    return found
