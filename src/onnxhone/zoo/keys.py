"""The keys of a recipe, the type that each takes, and which of them name files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.io.hub import is_on_hub

Table = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    description: str
    fits: Callable[[Any], bool]
    names_files: bool = False


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_table(value: Any, fits: Callable[[Any], bool] = lambda _: True) -> bool:
    return isinstance(value, dict) and all(map(fits, value.values()))


def _is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_texts(value: Any) -> bool:
    return _is_text(value) or _is_list(value, _is_text)


def _is_whole(value: Any) -> bool:
    return type(value) is int  # Not a bool.


def _is_constant(value: Any) -> bool:
    return isinstance(value, str | int | float) or _is_list(value, _is_constant)


def _is_axis(value: Any) -> bool:
    return bool(value) and (
        _is_list(value, lambda item: _is_text(item) or _is_whole(item)) or _is_table(value, _is_table)
    )


_TEXT = Kind("a string", _is_text)
_TEXTS = Kind("a string or a list of strings", _is_texts)
_PATH = Kind("a path", _is_text, names_files=True)
_PATHS = Kind("a path or a list of paths", _is_texts, names_files=True)
_WHOLE = Kind("a whole number", _is_whole)
_NUMBER = Kind("a number", lambda value: type(value) in (int, float))
_SWITCH = Kind("true or false", lambda value: isinstance(value, bool))
_NAMED = Kind("a string, or a list or table of strings", lambda value: _is_texts(value) or _is_table(value, _is_text))
_SHAPES = Kind(
    'shapes, such as { x = [1, 3, 224, 224] } or "x:1,3,224,224"',
    lambda value: _is_texts(value) or _is_table(value, lambda shape: _is_text(shape) or _is_list(shape, _is_whole)),
)
_CONSTANTS = Kind("a table, such as { sr = 16000 }", lambda value: _is_texts(value) or _is_table(value, _is_constant))

# The fields of Options, which is slow to import.
OPTIONS = {
    **dict.fromkeys(("data", "test_data", "custom_op_library"), _PATHS),
    **dict.fromkeys(("tokenizer", "plan"), _PATH),
    **dict.fromkeys(("calib_limit", "seed", "threads", "opset", "block_size"), _WHOLE),
    **dict.fromkeys(("min_agreement", "time_limit"), _NUMBER),
    **dict.fromkeys(("save_as_external_data", "per_channel", "search"), _SWITCH),
    **dict.fromkeys(("io_types", "activation_type", "weight_type", "format", "calibration"), _TEXT),
    **dict.fromkeys(("text_column", "preprocess", "target", "providers", "exclude", "include"), _TEXTS),
    **dict.fromkeys(("sample_shapes", "input_shapes"), _SHAPES),
    **dict.fromkeys(("state", "task"), _NAMED),
    "input_values": _CONSTANTS,
}
VARIANT = {**OPTIONS, "base": _TEXT, "path": _TEXT}
AXIS_VALUE = {
    **OPTIONS,
    "model": _PATH,
    "depends_on": _PATHS,
    **dict.fromkeys(("name", "path", "preset"), _TEXT),
    "variants": Kind(
        'a list of labels, such as ["slim", "int8"]',
        lambda value: bool(value) and (_is_text(value) or _is_list(value, lambda v: _is_text(v) or _is_table(v))),
    ),
}
MODEL = {
    **AXIS_VALUE,
    "matrix": Kind('a table of lists, such as { size = ["s", "m"] }', lambda value: _is_table(value, _is_axis)),
}
RECIPE = {
    "format_version": _WHOLE,
    "output": _PATH,
    "defaults": Kind("a table under [defaults]", _is_table),
    "variants": Kind(
        "tables under [variants.LABEL]; the list of those to build goes under [defaults] or [[models]]",
        lambda value: _is_table(value, _is_table),
    ),
    "models": Kind("tables, each under its own [[models]]", lambda value: _is_list(value, _is_table)),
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
    if constants := table.get("input_values"):
        if not isinstance(constants, dict):
            from onnxhone.samples.feeder import assignments

            constants = assignments(constants, "input_values", "NAME=VALUE")
        found["input_values"] = {
            name: locate(value) if str(value).lower().endswith(".npy") else value for name, value in constants.items()
        }
    return found
