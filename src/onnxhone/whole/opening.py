"""From the model that a user names to the job for it."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import name_of
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source, load
from onnxhone.options import Options
from onnxhone.pipeline.job import Job
from onnxhone.pipeline.judging.comparison import Comparison, Other
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.outputs.outlet import ONLY_GRAPH, Outlet
from onnxhone.pipeline.subject import Subject
from onnxhone.samples.inputs import inputs_of
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.target import Target
from onnxhone.whole.assembly import AssemblyJudge
from onnxhone.whole.comparison import OtherFolder
from onnxhone.whole.files.export import folder_of
from onnxhone.whole.files.folder import TEXT, Folder
from onnxhone.whole.files.outlet import FolderOutlet
from onnxhone.whole.files.settings import with_folders
from onnxhone.whole.generation.judge import GenerationJudge
from onnxhone.whole.generation.readings import GENERATE
from onnxhone.whole.generation.subject import Generation
from onnxhone.whole.job import Kind, WholeJob
from onnxhone.whole.towers import Towers

Compare = Callable[[Judge, Sequence[Target], bool], Comparison]

_TOWERS, _GENERATION = Kind(Towers, AssemblyJudge), Kind(Generation, GenerationJudge)
_WRITES_TEXT = r"(ForCausalLM|LMHeadModel)\b"


def _is_decoder(folder: Folder) -> bool:
    graph = load(folder.graph(ONLY_GRAPH))
    roles = {spec.role for spec in inputs_of(graph).values()}
    says_so = re.search(_WRITES_TEXT, str(folder.settings(MODEL_CONFIG).get("architectures")))
    return "ids" in roles and "logits" in map(name_of, graph.graph.outputs) and bool(says_so or "past" in roles)


def kind_of(folder: Folder, options: Options) -> Kind | None:
    """None where its one graph is judged by itself."""
    if TEXT in folder.graphs:
        return _TOWERS
    tasks = (
        listed(options.task) if isinstance(options.task, str | list | tuple) else [options.task] * bool(options.task)
    )
    if tasks == [GENERATE]:
        return _GENERATION
    if ONLY_GRAPH not in folder.graphs and tasks:
        raise OnnxhoneError(
            f"an encoder or decoder in a folder has the task {GENERATE}", "leave out --task, or pass one .onnx file"
        )
    return _GENERATION if ONLY_GRAPH not in folder.graphs or (not tasks and _is_decoder(folder)) else None


@dataclass(frozen=True)
class Opened:
    """A model with its graphs found."""

    source: Source
    folder: Folder | None
    kind: Kind | None

    @classmethod
    def of(cls, source: Source, options: Options) -> "Opened":
        folder = folder_of(source)
        if folder is None and isinstance(source, str | os.PathLike) and options.task in (GENERATE, [GENERATE]):
            folder = Folder.around(source)
        return cls(source, folder, kind_of(folder, options) if folder else None)

    @property
    def graph(self) -> Source:
        """Its only one."""
        return self.source if self.folder is None else self.folder.graph(ONLY_GRAPH)

    def judge(self, options: Options, ort: OnnxRuntime) -> Judge:
        """Of other models, on all the samples."""
        if self.folder and self.kind:
            return self.kind.judge(self.kind.subject(self.folder, options, ort, calibrating=False))
        return Judge(Subject(self.graph, options, ort, calibrating=False))

    def other(self, source: Source, number: int) -> Compare:
        """A model to hold against this one. It is read at once, so that a mistake stops the job before any work."""
        if not isinstance(source, str | os.PathLike) or not hub.is_folder(source):
            if self.kind is None:
                return Other(source, number).against
            if isinstance(source, onnx.ModelProto):
                raise OnnxhoneError("a whole model is compared with files", "give a folder")
            return self._other_graphs(source, Folder.around(source)).against
        folder = Folder.at(source)
        is_lone = self.kind is None and ONLY_GRAPH in folder.graphs
        other = Other(folder.graph(ONLY_GRAPH), number) if is_lone else self._other_graphs(source, folder)

        def against(judge: Judge, targets: Sequence[Target], layers: bool) -> Comparison:
            return with_folders(replace(other.against(judge, targets, layers), model=str(source)), self.folder, folder)

        return against

    def _other_graphs(self, source: hub.Location, folder: Folder) -> OtherFolder:
        found = OtherFolder(str(source), folder)
        if self.kind is None or self.folder is None or not found.does_the_job_of(self.folder):
            cause = f"{source} does not have the graphs that {self.source} has"
            raise OnnxhoneError(cause, "compare two folders of one model, or two files")
        return found


def open_job(source: Source, options: Options) -> Job:
    opened = Opened.of(source, options)
    folder, outlet = opened.folder, Outlet(source, opened.folder)
    if folder is not None and isinstance(source, str | os.PathLike) and hub.is_folder(source):
        folder.announce()
        outlet = FolderOutlet(source, folder)
    return (
        WholeJob(opened.kind, folder, options, outlet) if folder and opened.kind else Job(opened.graph, options, outlet)
    )
