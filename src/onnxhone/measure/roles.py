"""What each output is for: as the user says, or the model's own files, or else the graph and the original's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.measure.hints import Hints
from onnxhone.measure.tally import ALL_LOST, NOTHING, Tally
from onnxhone.measure.tasks import SINGLE_OUTPUT, TASKS, rank
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.custom import Custom
from onnxhone.measure.tasks.detect import find_detector
from onnxhone.measure.tasks.labels import Labels, Pick
from onnxhone.measure.tasks.meanings import hidden_meanings
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Joint, ReadFeed, Reading
from onnxhone.measure.tasks.tensor import Tensor, concatenated_parts
from onnxhone.model.graph import name_of, required_inputs
from onnxhone.model.tensors import Array
from onnxhone.options import TaskChoice
from onnxhone.samples.inputs import inputs_of
from onnxhone.samples.text.pairs import pairs_in

Arrays = Sequence[Array]
Examples = Sequence[Example[Arrays]]

NON_NUMBERS = ("NaN", "infinity")


def new_non_number(expected: Array, got: Array) -> str:
    """Which of NON_NUMBERS the variant gives where the original does not, if any."""
    if got.dtype.kind != "f" or np.isfinite(got).all():
        return ""
    alike = expected.shape == got.shape and expected.dtype.kind == "f"
    if (np.isnan(got) & ~(alike and np.isnan(expected))).any():
        return "NaN"
    return "infinity" * bool((np.isinf(got) & (not alike or expected != got)).any())


@dataclass(frozen=True)
class Role:
    """One reading of one output, or of several that are judged together."""

    label: str
    outputs: tuple[int, ...]
    reading: Reading[Any]
    where: tuple[slice, ...] | None = None  # The part of its one output. None if it reads them all.
    mask: str = ""  # The input that says which of its positions count.
    is_second: bool = False  # Another reading of the same output comes first, so this one may have nothing to say.
    must_vary: bool = True  # Otherwise samples that all get one answer are no cause for doubt.
    as_numbers: bool = False  # Its integers are quantities, such as shades, and not labels.
    names: Mapping[int, str] = field(default_factory=dict, repr=False)

    @property
    def task(self) -> str:
        return self.reading.task

    def answer(self, outputs: Arrays, feed: ReadFeed = dict) -> Any:
        """What the reading takes."""
        if self.where is None:
            return outputs
        array = np.asarray(outputs[self.outputs[0]][self.where], np.float32 if self.as_numbers else None)
        mask = feed().get(self.mask) if self.mask else None
        if mask is not None and mask.shape == array.shape[:2] and not mask.all():
            return array[mask != 0][None]
        return array

    def fitted(self, examples: Examples) -> "Role":
        own = [example._replace(answer=self.answer(example.answer, example.feed)) for example in examples]
        with np.errstate(all="ignore"):
            return replace(self, reading=self.reading.fitted(own)) if self.must_vary else self

    def compare(self, expected: Arrays, got: Arrays, feed: ReadFeed = dict) -> Tally:
        return self.judge(Example(expected, feed), got)

    def judge(self, example: Example[Arrays], got: Arrays) -> Tally:
        expected, feed = example.answer, example.feed
        for index in self.outputs:
            if fault := new_non_number(expected[index], got[index]):
                return ALL_LOST._replace(fault=fault)
        ours = example._replace(answer=self.answer(expected, feed))
        with np.errstate(all="ignore"):
            if all(self.reading.lines_up(expected[index], got[index]) for index in self.outputs):
                return self._tally(ours, self.answer(got, feed))
            whole = self._tally(ours, ours.answer)
        parts = whole.parts and whole.parts._replace(kept=0 * whole.parts.kept)
        total = max(whole.total, not self.is_second)
        return Tally(0, total, total, total, 1, parts)

    def _tally(self, ours: Example[Any], theirs: Any) -> Tally:
        return self.reading.compare(ours, theirs) if self.where is None or theirs.size else NOTHING


def find_roles(
    model: ir.Model, examples: Examples, choice: TaskChoice = None, hints: Hints | None = None
) -> list[Role]:
    """At least one for every output, given what the original answers on a few samples."""
    values, hints = list(model.graph.outputs), hints or Hints()
    if callable(choice):
        return [Role("all outputs", tuple(range(len(values))), Custom(choice))]
    chosen = _chosen_tasks(choice, [name_of(value) for value in values])
    answers = [example.answer for example in examples]
    reads_text = all(value.dtype and not value.dtype.is_floating_point() for value in required_inputs(model))
    reads_text = reads_text and not any(value.shape and len(value.shape) > 3 for value in required_inputs(model))
    pairs = [pair for example in examples for pair in pairs_in(example.feed())] if reads_text else []
    has_queries = any(example.query is not None for example in examples)
    reads_pairs = has_queries or (bool(pairs) and all(pair.has_two for pair in pairs))
    outputs = [
        Output(value, [answer[index] for answer in answers], reads_text, reads_pairs, has_queries, hints)
        for index, value in enumerate(values)
    ]
    said = [chosen.get(index) or hints.task_of(output.name) for index, output in enumerate(outputs)]
    free = {index: output for index, output in enumerate(outputs) if said[index] in (None, "detect")}
    joints: list[Joint] = []
    with np.errstate(all="ignore"):
        if detector := find_detector(free, answers, "detect" in said, "detect" in chosen.values()):
            joints.append(Joint(tuple(detector.outputs), detector, is_sure=True))
        for name, each in SINGLE_OUTPUT.items():
            taken = {index for joint in joints for index in joint.outputs}
            free = {at: output for at, output in enumerate(outputs) if said[at] in (None, name) and at not in taken}
            if joint := each.joint(free, name in said):
                joints.append(joint)
                # A task that is named for every output is this one's, and the rest are read as they would be.
                said = [None if task == name else task for task in said]
                chosen = {index: task for index, task in chosen.items() if task != name}
        roles = [Role(", ".join(outputs[i].name for i in each.outputs), each.outputs, each.reading) for each in joints]
        for index, output in enumerate(outputs):
            if not any(index in joint.outputs for joint in joints if joint.is_sure):
                as_numbers = index not in chosen and output.is_quantity
                output = replace(output, arrays=[a.astype(np.float32) for a in output.arrays]) if as_numbers else output
                task, mask = _task(output, said[index], index in chosen), _mask(model, examples, output)
                make = partial(Role, outputs=(index,), mask=mask, must_vary=output.must_vary, as_numbers=as_numbers)
                own = _roles(make, output, task, is_sure=task == said[index], by_user=index in chosen)
                is_shared = any(index in joint.outputs for joint in joints)
                roles += [replace(role, is_second=True) for role in own] if is_shared else own
    roles = [_as_pick(role, roles, outputs) for role in roles]
    return [replace(role, names=hints.names) for role in roles]


def _chosen_tasks(choice: str | Sequence[str] | Mapping[str, str] | None, names: list[str]) -> dict[int, str]:
    if isinstance(choice, Mapping):
        entries = list(choice.items())
    else:
        entries = [spec.rpartition("=")[::2] for spec in listed(choice)]
    chosen: dict[int, str] = {}
    for name, task in sorted(entries):  # A task for every output comes first, and named ones override it.
        if task not in TASKS:
            raise unknown_name("task", task, TASKS)
        if name and name not in names:
            raise unknown_name("output", name, names)
        chosen |= {index: task for index, output in enumerate(names) if name in ("", output)}
    return chosen


def _task(output: Output, said: str | None, by_user: bool) -> str:
    if said == "detect" or (not output.is_regular and not by_user):
        return "tensor"
    if said == "tensor" and not by_user and output.has_queries and rank.TASK.fits(output):
        return "rank" if rank.TASK.recognizes(output) else said  # A config tells no reranker from a model that rates.
    if said and SINGLE_OUTPUT[said].fits(output):
        return said
    if by_user:
        raise OnnxhoneError(
            f"output {output.name!r} of shape {list(output.shape)} does not fit the task {said!r}",
            "give it another with --task OUTPUT=TASK",
        )
    return next(name for name, task in SINGLE_OUTPUT.items() if task.fits(output) and task.recognizes(output))


def _roles(make: Callable[..., Role], output: Output, task: str, is_sure: bool, by_user: bool) -> list[Role]:
    """Unless the task is sure, every plausible reading must hold."""
    roles = []
    for label, where in concatenated_parts(output.value) if task == "tensor" and output.is_float else [("", ())]:
        part = replace(output, arrays=[np.asarray(array[where]) for array in output.arrays])
        readings = SINGLE_OUTPUT[task].readings(part)
        if isinstance(readings[0], Tensor) and part.is_regular:
            readings += hidden_meanings(part, readings[0].channels)
        readings = readings[: 1 if is_sure else None]
        if not by_user and task != "rank":
            readings += rank.plausible_order(part)
        for place, reading in enumerate(readings):
            roles.append(make(output.name + label, reading=reading, where=where, is_second=place > 0))
    return roles


def _as_pick(role: Role, roles: Sequence[Role], outputs: Sequence[Output]) -> Role:
    """A label that is picked from scores which are judged too."""
    label = outputs[role.outputs[0]]
    for other in roles if isinstance(role.reading, Labels) and label.is_picked else ():
        scores = outputs[other.outputs[0]]
        pairs = zip(label.arrays, scores.arrays, strict=True)
        if isinstance(other.reading, Classify) and all(a.size * b.shape[-1] == b.size for a, b in pairs):
            both = (*role.outputs, *other.outputs)
            return Role(role.label, both, Pick(*both), is_second=True)
    return role


def _mask(model: ir.Model, examples: Examples, output: Output) -> str:
    """The attention mask, if the output has an answer for each of its positions."""
    masks = [name for name, spec in inputs_of(model).items() if spec.role == "mask"]
    if not masks or output.rank < 2 or (output.rank == 2 and output.has_fixed(1) and not output.is_named("start|end")):
        return ""  # A row of classes may be as long as the mask by chance.
    given = [example.feed().get(masks[0]) for example in examples]
    pairs = zip(given, output.arrays, strict=True)
    return masks[0] * all(mask is not None and mask.shape == array.shape[:2] for mask, array in pairs)
