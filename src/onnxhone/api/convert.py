"""One variant of one model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import Source
from onnxhone.model.io.save import check_writable
from onnxhone.options import Data, FilePath, Options
from onnxhone.pipeline.outputs.destination import is_same_file
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.results import BuildResult, VariantResult
from onnxhone.pipeline.watching import Reads, watching
from onnxhone.precision.variants import find_variants
from onnxhone.whole.opening import open_job


def convert_job(model: Source, output: FilePath, to: str, options: Options) -> BuildResult:
    variants = find_variants(to)
    if len(variants) > 1:
        raise OnnxhoneError("convert writes one variant", "use build for several")
    path, reads = Path(output), Reads()
    check_writable(path.parent)
    with watching(reads) if path.exists() else nullcontext():
        job, shelf = open_job(model, options), Shelf(path.parent)
    job.refuse_impossible(variants[0], path)
    if any(is_same_file(file, path) for file in reads.files | reads.suspected):
        shelf.keep(path, "what the data script reads")
    return job.summary([job.make(variants[0], path, shelf)])


def convert(
    model: Source, output: FilePath, to: str = "int8", data: Data | None = None, **options: Any
) -> VariantResult:
    """Write one variant to `output`, with its plan beside it. One that fails its check goes to rejected/ instead.

    `data` is paths, an iterable of feeds, or a reader with `get_next()`. The keywords are the fields of `Options`.
    """
    return convert_job(model, output, to, Options.of({"data": data, **options})).variants[0]
