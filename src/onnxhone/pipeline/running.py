"""Getting the original to run on this machine's ONNX Runtime, as it is or as near as may be."""

from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir

from onnxhone import progress
from onnxhone.model.graph import name_of
from onnxhone.precision import retype
from onnxhone.samples.feeds import Feed, Outputs, Run
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session


def adapted(run: Run, model: ir.Model, original: ir.Model) -> Run:
    """Take the original's types, where the model has others."""
    inputs = {name_of(value): value.dtype for value in model.graph.inputs}
    feeds = {
        name: dtype.numpy()
        for value in original.graph.inputs
        if (dtype := inputs.get(name := name_of(value))) is not None and dtype != value.dtype
    }

    def converting(feed: Feed) -> Outputs:
        return run({name: array.astype(feeds[name]) if name in feeds else array for name, array in feed.items()})

    return converting if feeds else run


def _widened(model: ir.Model) -> ir.Model:
    """The runtime has few kernels for bfloat16 and float64, and takes no bfloat16 arrays."""
    wide = retype.widened(model)
    if any(value.dtype == ir.DataType.BFLOAT16 for value in (*model.graph.inputs, *model.graph.outputs)):
        retype.convert_interface(wide, ir.DataType.FLOAT)
    return wide


class Runner:
    def __init__(self, model: ir.Model, ort: OnnxRuntime) -> None:
        self.model = self._given = model  # What is really run.
        self.ort, self._has_run = ort, False

    def _ways(self) -> Iterator[tuple[ir.Model, bool]]:
        yield self._given, True
        if retype.needs_widening(self._given):
            yield _widened(self._given), True
        yield self._given, False

    def _start(self, feed: Feed | None = None) -> Run | RuntimeFailure:
        """The first way that loads and takes the feed, or else the first failure."""
        failures = []
        for model, optimize in self._ways():
            try:
                run = adapted(Session(model, self.ort, threads=1, optimize=optimize).run, model, self._given)
                if feed is not None:
                    run(feed)
            except RuntimeFailure as failure:
                failures.append(failure)
                continue
            if model is not self._given:
                progress.say("the original has no CPU kernels in its own types, so its answers are computed in fp32")
            if not optimize:
                progress.say(f"running everything with the runtime's optimizations off. With them: {failures[0].cause}")
            self.model, self.ort.optimize = model, self.ort.optimize and optimize
            return run
        return failures[0]

    @cached_property
    def _loaded(self) -> Run | RuntimeFailure:
        return self._start()

    @property
    def failure(self) -> str | None:
        return self._loaded.cause if isinstance(self._loaded, RuntimeFailure) else None

    def settle_on(self, feed: Feed) -> None:
        """A model may load in one way, and run only in another."""
        if self._has_run or isinstance(self._loaded, RuntimeFailure):
            return
        try:
            self._loaded(feed)
        except RuntimeFailure:
            if isinstance(other := self._start(feed), RuntimeFailure):
                return
            vars(self)["_loaded"] = other
        self._has_run = True

    def unload(self) -> None:
        vars(self).pop("_loaded", None)

    def __call__(self, feed: Feed) -> Outputs:
        if isinstance(self._loaded, RuntimeFailure):
            raise self._loaded
        return self._loaded(feed)
