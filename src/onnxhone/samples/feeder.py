"""From what a source gives to a whole feed: names, constant side inputs and initial state."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.graph import name_of, required_inputs
from onnxhone.model.tensors import Array
from onnxhone.samples.arrays.stored import only_array
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import Input, Shape, cast, inputs_of

T = TypeVar("T")
Assignments = Mapping[str, Any] | Sequence[str]


def assignments(given: Assignments, flag: str, form: str) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    pairs = {}
    for text in listed(given):
        left, _, right = (part.strip() for part in text.partition("="))
        if not left or not right:
            raise OnnxhoneError(f"cannot read {flag} {text!r}", f"write it as {form}")
        pairs[left] = right
    return pairs


def value_file(value: Any) -> Path | None:
    """The .npy file that a constant names, if it does."""
    return Path(value) if isinstance(value, str | Path) and str(value).lower().endswith(".npy") else None


def _constant(spec: Input, value: Any) -> Array:
    label = f"--input-values {spec.name}={value}"
    if file := value_file(value):
        return spec.fit(only_array(file), label)
    try:
        if isinstance(value, str) and spec.dtype.kind != "O":
            value = json.loads(f"[{value.lower()}]")  # So that "480,640" needs no brackets.
            value = value[0] if len(value) == 1 else value
        array = np.array(value)
    except ValueError:
        raise OnnxhoneError(f"cannot read {label}", "give a number, true or false, a list or an .npy file") from None
    if array.dtype.kind in "iu" and spec.dtype.kind in "fV":
        array = array.astype(np.float64)
    fitted = cast(array, spec.dtype)
    if fitted is None:
        raise OnnxhoneError(f"{label}: input {spec.name!r} takes {spec}", "give a value of that type")
    return fitted


class Feeder:
    """Completes samples, and refuses those that do not fit the model."""

    def __init__(self, model: ir.Model, values: Assignments, state: Assignments, shapes: Mapping[str, Shape]) -> None:
        self.inputs = inputs_of(model)
        for value in required_inputs(model):
            if name_of(value) not in self.inputs and not isinstance(value.type, ir.OptionalType):
                raise OnnxhoneError(
                    f"input {value.name!r} is a {value.type}, and samples can only be tensors", "leave out --data"
                )
        for name, shape in shapes.items():
            spec = self._input(name)
            if not spec.accepts(tuple(shape)):
                raise OnnxhoneError(
                    f"--sample-shapes gives {name!r} the shape {list(shape)}, but it takes {spec}",
                    "change only the dynamic axes",
                )
        self._shapes = shapes
        self._constants = {
            name: _constant(self._input(name), value)
            for name, value in assignments(values, "--input-values", "NAME=VALUE").items()
        }
        outputs = [name_of(value) for value in model.graph.outputs]
        self.state: dict[str, int] = {}
        for output, name in assignments(state, "--state", "OUTPUT=INPUT").items():
            if output not in outputs:
                raise unknown_name("output", output, outputs)
            index, spec = outputs.index(output), self._input(name)
            if (dtype := model.graph.outputs[index].dtype) is not None and dtype.numpy() != spec.dtype:
                raise OnnxhoneError(
                    f"output {output!r} is {dtype.numpy()} and cannot feed {name!r}, which takes {spec}",
                    "write --state as OUTPUT=INPUT",
                )
            self.state[name] = index
        self.wanted = [  # What a source has to give.
            spec
            for name, spec in self.inputs.items()
            if spec.required and name not in self._constants and name not in self.state
        ]
        self.ignored: set[str] = set()  # Names in the samples that are not inputs.

    def _input(self, name: str) -> Input:
        if name not in self.inputs:
            raise unknown_name("input", name, self.inputs)
        return self.inputs[name]

    def sized(self, spec: Input) -> Input:
        """The input, with its axes fixed where the user has sized the samples."""
        return replace(spec, dims=tuple(self._shapes[spec.name])) if spec.name in self._shapes else spec

    def in_order(self, items: Sequence[T], label: str) -> dict[str, T]:
        """Name the arrays of a sample by their position."""
        for specs in (self.wanted, [spec for spec in self.inputs.values() if spec.required], self.inputs.values()):
            if len(specs) == len(items):
                return {spec.name: item for spec, item in zip(specs, items, strict=True)}
        raise OnnxhoneError(
            f"{label} holds {len(items)} unnamed array(s), but the model takes {self.listing()}",
            "name the arrays after the inputs, as np.savez(file, NAME=array) does, or give the rest by --input-values",
        )

    def by_name(self, items: Mapping[str, T], label: str) -> dict[str, T]:
        """The arrays of a sample that are inputs. A lone array needs no name where only one input is wanted."""
        known = {name: item for name, item in items.items() if name in self.inputs}
        if not known and (len(items) == len(self.wanted) == 1 or list(items)[:1] == ["arr_0"]):
            return self.in_order(list(items.values()), label)
        for spec in self.wanted:
            if spec.name not in known:
                raise self.lacking(spec, f"{label}, which holds {', '.join(map(repr, items)) or 'nothing'},")
        self.ignored.update(str(name) for name in items if name not in known)
        return known

    def listing(self) -> str:
        return ", ".join(f"{spec.name!r} ({spec})" for spec in self.wanted) or "no input"

    def lacking(self, spec: Input, source: str) -> OnnxhoneError:
        return OnnxhoneError(
            f"{source} gives nothing for input {spec.name!r} ({spec})",
            f"put it in the samples, or give a constant with --input-values {spec.name}=VALUE",
        )

    def complete(self, arrays: Feed, label: str) -> Feed:
        """A feed that fits the model exactly."""
        feed = {
            name: self.inputs[name].fit(array, label) for name, array in arrays.items() if name not in self._constants
        }
        for name, value in self._constants.items():
            feed[name] = self._spread(self.inputs[name], value, feed)
        for name in self.state:
            if name not in feed:
                feed[name] = self.zeros(self.inputs[name], feed)
        return {name: feed[name] for name in self.inputs if name in feed}

    def _shape(self, spec: Input, feed: Feed) -> Shape:
        """A side input's shape: a dynamic axis is as long as its namesake in the sample, or else 1."""
        known = {
            dim: size
            for name, array in feed.items()
            for dim, size in zip(self.inputs[name].dims or (), array.shape, strict=False)
            if dim != "?"
        }
        return tuple(dim if isinstance(dim, int) else known.get(dim, 1) for dim in self.sized(spec).dims or ())

    def zeros(self, spec: Input, feed: Feed) -> Array:
        """The state before the first step. A decoder's past is then empty."""
        shape = list(self._shape(spec, feed))
        if spec.cache_axis:
            shape[spec.cache_axis] = 0
        return np.zeros(shape, spec.dtype)

    def _spread(self, spec: Input, value: Array, feed: Feed) -> Array:
        """A constant, repeated along the axes that it lacks."""
        lacking = self._shape(spec, feed)[: max((spec.rank or 0) - value.ndim, 0)]
        return spec.fit(np.broadcast_to(value, lacking + value.shape).copy(), f"--input-values {spec.name}")
