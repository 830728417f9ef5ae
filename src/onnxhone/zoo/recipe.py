"""Reading a recipe, and expanding its defaults, matrices and templates into entries."""

import itertools
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.io import hub
from onnxhone.zoo import keys
from onnxhone.zoo.entries import Entry, distinct
from onnxhone.zoo.keys import Table, check, located, within
from onnxhone.zoo.presets import FOLDER_PATH, ORIGINAL, Preset, find_preset

FORMAT_VERSION = 1

_SYNTAX_HINT = "put strings in straight quotes, and write paths with forward slashes"


@dataclass(frozen=True)
class Recipe:
    path: Path
    output: Path
    entries: Sequence[Entry]
    labels: Sequence[str]  # Of the variants that it defines.


def is_recipe(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() == ".toml"


def _parse(path: Path) -> Table:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OnnxhoneError(f"cannot be read: {error.strerror}", "give the path of a recipe") from None
    except UnicodeDecodeError:
        raise OnnxhoneError("not UTF-8 text", "save it with the encoding UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise OnnxhoneError(f"not valid TOML: {error}", f"save it as UTF-8, {_SYNTAX_HINT}") from None
    version = table.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise OnnxhoneError(f"its format is {version}, and this onnxhone reads {FORMAT_VERSION}", "upgrade onnxhone")
    check(table, keys.RECIPE)
    if not table.get("models"):
        raise OnnxhoneError("it lists no models", 'add [[models]], with model = "PATH" below it')
    with within("[defaults]"):
        check(table.get("defaults", {}), keys.MODEL)
    for label, variant in table.get("variants", {}).items():
        with within(f"[variants.{label}]"):
            check(variant, keys.VARIANT)
    return table


def _fill(fields: Mapping[str, str], template: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in fields:
            raise unknown_name("placeholder", match[0], (f"{{{name}}}" for name in fields))
        return fields[match[1]]

    return re.sub(r"\{([^{}]*)\}", value, template)


def _cells(model: Table) -> Iterator[tuple[dict[str, str], Table]]:
    """Each combination of the matrix's values, and the model's keys with those that the values bring."""
    axes: dict[str, dict[str, Table]] = {}
    for axis, values in model.get("matrix", {}).items():
        if axis in ("variant", "variants", "suffix", "stem"):
            raise OnnxhoneError(f"a matrix cannot have an axis {axis!r}", "list variants beside it, or rename the axis")
        axes[axis] = values if isinstance(values, dict) else {str(value): {} for value in values}
        for value, table in axes[axis].items():
            with within(f"matrix.{axis}.{value}"):
                check(table, keys.AXIS_VALUE)
    for values in itertools.product(*axes.values()):
        cell = dict(zip(axes, values, strict=True))
        yield cell, model | {key: item for axis in axes for key, item in axes[axis][cell[axis]].items()}


def _variants(listed: str | Sequence[Any], labels: Mapping[str, Table]) -> Iterator[tuple[str, Table]]:
    for item in [listed] if isinstance(listed, str) else listed:
        if isinstance(item, str):
            yield from ((label, labels.get(label, {})) for label in map(str.strip, item.split(",")))
            continue
        with within("variants"):
            check(item, {**keys.VARIANT, "label": keys.VARIANT["base"]})
            if "label" not in item:
                raise OnnxhoneError("a variant has no label", 'write it as { label = "q8", base = "int8-dynamic" }')
        yield item["label"], labels.get(item["label"], {}) | item


def _relative(text: str, is_folder: bool) -> PurePosixPath:
    path = PurePosixPath(keys.portable(text))
    if PureWindowsPath(path).anchor or ".." in path.parts:
        raise OnnxhoneError(f"the path {text!r} leaves the output folder", "set that folder with `output` or -o")
    if is_folder and (path.suffix == ".onnx" or not path.name):
        raise OnnxhoneError(f"the model is a folder, and the path {text!r} names none", f'write it as "{FOLDER_PATH}"')
    if not is_folder and path.suffix != ".onnx":
        raise OnnxhoneError(f"the path {text!r} does not end in .onnx", 'write it as "{name}/{variant}.onnx"')
    return path


@dataclass(frozen=True)
class _Expander:
    home: Path
    output: Path
    labels: Mapping[str, Table]
    overrides: Table  # With its files located.

    def entries(self, cell: dict[str, str], table: Table) -> Iterator[Entry]:
        if "model" not in table:
            raise OnnxhoneError("it names no file", 'add model = "PATH"')
        name = _fill(cell, table.get("name", "")) or "-".join(cell.values())
        fields = {"name": name, **cell} if name else cell
        model = located({"model": table["model"]}, self.home, partial(_fill, fields))["model"]
        stem = hub.folder_name(model) if hub.is_folder(model) else Path(model).stem
        name = name or stem
        preset = find_preset(table.get("preset", "plain"))
        if hub.is_folder(model):
            variants = ["slim" if label == ORIGINAL else label for label in preset.variants]
            preset, table = replace(preset, path=FOLDER_PATH, variants=variants), preset.for_folders | table
        listed = self.overrides.get("variants") or table.get("variants") or preset.variants
        for label, variant in _variants(listed, {**preset.labels, **self.labels}):
            fields = {"name": name, "stem": stem, "variant": label, "suffix": preset.suffix(label)}
            yield self._entry(model, table | variant, preset, fields, cell)

    def _entry(self, model: Path | str, table: Table, preset: Preset, fields: Table, cell: dict[str, str]) -> Entry:
        fill = partial(_fill, fields | cell)
        # A preset's path needs the whole name, which an axis called "name" is only a part of.
        path = fill(table["path"]) if "path" in table else _fill(fields, preset.path)
        found = located(table, self.home, fill) | self.overrides
        base, extra = str(table.get("base", fields["variant"])), found.get("depends_on", [])
        return Entry(
            fields["name"],
            fields["variant"],
            base,
            model,
            {key: value for key, value in found.items() if key in keys.OPTIONS and base != ORIGINAL},
            [Path(file) for file in (extra if isinstance(extra, list) else [extra]) if base != ORIGINAL],
            self.output,
            _relative(path, hub.is_folder(model)),
            tuple(cell.values()),
        )


def read_recipe(path: Path, output: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`overrides` are options, or the variants, that replace the recipe's. Their paths are the working folder's."""
    given = {key: keys.plain(value) for key, value in (overrides or {}).items() if value is not None}
    check(given, {**keys.OPTIONS, "variants": keys.MODEL["variants"]})
    home = path.parent.resolve()
    with within(path):
        table = _parse(path)
        folder = (output or home / Path(keys.portable(table.get("output", "out"))).expanduser()).resolve()
        expander = _Expander(home, folder, table.get("variants", {}), located(given, Path.cwd()))
        entries: list[Entry] = []
        for number, model in enumerate(table["models"], 1):
            with within(f"[[models]] number {number}"):
                check(model, keys.MODEL)
                for cell, merged in _cells(table.get("defaults", {}) | model):
                    entries += expander.entries(cell, merged)
        return Recipe(home / path.name, folder, distinct(entries), list(expander.labels))
