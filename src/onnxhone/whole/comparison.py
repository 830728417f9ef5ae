"""Any tool's folder, judged against the original's as a variant is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxhone.model.io import hub
from onnxhone.model.io.load import load
from onnxhone.model.io.save import stored_size
from onnxhone.model.limits import check_demands
from onnxhone.pipeline.judging import verdict
from onnxhone.pipeline.judging.comparison import NOT_RUN, Comparison, concluded, lines_up
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.targets.target import Target
from onnxhone.whole.assembly import AssemblyJudge, Graph, in_use
from onnxhone.whole.files.folder import ENCODER, TEXT, Folder
from onnxhone.whole.verdict import Written, measure


class OtherFolder:
    """Read at once, so that a mistake stops the job before any work."""

    def __init__(self, name: str, folder: Folder) -> None:
        self.name, self._folder, self._files = name, folder, dict[str, Written]()
        for role in folder.graphs:
            check_demands(model := load(location := folder.graph(role)))
            self._files[role] = Written(model if hub.is_on_hub(location) else Path(location), model)

    def does_the_job_of(self, original: Folder) -> bool:
        """Its decoder may be merged where the original's is split."""
        return bool(self._files) and all((role in self._files) == (role in original.graphs) for role in (ENCODER, TEXT))

    def against(self, judge: Judge, targets: Sequence[Target], layers: bool) -> Comparison:
        assert isinstance(judge, AssemblyJudge)
        originals = judge.subject.files
        faults = [
            f"in {self._folder.graphs[role]}, {fault}"
            for role, file in self._files.items()
            if role in originals
            for fault in verdict.faults(file.model, originals[role].contract, Judge(originals[role]))
        ]
        types = {value.name: value.dtype for file in originals.values() for value in file.model.graph.inputs}
        faults += [
            f"in {self._folder.graphs[role]}, the input {value.name} was {types[value.name]} and is {value.dtype}"
            for role in self._files.keys() - originals.keys()
            for value in self._files[role].model.graph.inputs
            if types.get(value.name, value.dtype) != value.dtype
        ]
        size = sum(stored_size(self._files[role].model) for role in in_use(self._files))
        found = Comparison(self.name, "fail", "; ".join(faults), faults, size, size / judge.subject.size_bytes)
        if not all(
            lines_up(file.model, originals[role].model) for role, file in self._files.items() if role in originals
        ):
            return replace(found, notes=[NOT_RUN])
        unloaded = {role: Graph.of(list, file.model) for role, file in self._files.items()}
        judge.subject.refuse_unknown(unloaded, self._folder.graphs)
        found = concluded(found, [measure(self._files, judge, target, is_ours=False) for target in targets])
        return replace(found, notes=[*found.notes, *["--layers is for one graph: give it two .onnx files"] * layers])
