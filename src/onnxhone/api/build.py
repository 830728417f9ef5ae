"""Several variants of one model, with a report; or of all the models in a recipe."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxhone.api.zoo import build_zoo
from onnxhone.arguments import Texts
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import Source
from onnxhone.model.io.save import check_writable
from onnxhone.options import Data, FilePath, Options
from onnxhone.pipeline.budget import LADDER, Budget
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.results import BuildResult
from onnxhone.precision.variants import DEFAULT_VARIANTS, find_variants
from onnxhone.report.files import write_reports
from onnxhone.whole.opening import open_job
from onnxhone.zoo.recipe import is_recipe
from onnxhone.zoo.records import ZooResult


def build_model(
    model: Source, output: FilePath | None = None, variants: Texts | None = None, **options: Any
) -> BuildResult:
    chosen, folder = Options.of(options), Path("out" if output is None else output)
    budget = Budget.of(chosen)
    climbs = budget is not None and variants is None
    wanted = find_variants(LADDER if climbs else DEFAULT_VARIANTS if variants is None else variants)
    if not chosen.check:
        raise OnnxhoneError("build always checks its variants", "use convert to skip the check")
    check_writable(folder)
    job = open_job(model, chosen)
    shelf, claim = Shelf(folder), job.outlet.claim(folder, job.subject.as_loaded)
    wanted = job.worth_trying(wanted) if climbs else wanted
    outputs = [(variant, job.outlet.path_in(folder, variant)) for variant in wanted]
    with claim.held():
        claim.refuse_if_taken()
        for variant, path in outputs:
            job.refuse_impossible(variant, path)
        claim.shelve_earlier(shelf, is_judged=bool(job.subject.dataset.held_out))
        made = []
        for variant, path in outputs:
            made.append(job.make(variant, path, shelf))
            if climbs and replace(job.summary(made), budget=budget).recommended:
                break
        result = replace(job.summary(made), source=claim.owner, budget=budget)
        write_reports(result, folder / job.outlet.stem)
    return result


def build(
    model: Source,
    output: FilePath | None = None,
    variants: Texts | None = None,
    data: Data | None = None,
    **options: Any,
) -> BuildResult | ZooResult:
    """Write OUTPUT/STEM.VARIANT.onnx for each variant, with its plan, and a report on them all.

    `output` is "out" by default, and `variants` are slim, fp16 and int8. `data` is paths, an iterable of feeds, or a
    reader with `get_next()`. The keywords are the fields of `Options`.

    If `model` is a .toml recipe, what is given here overrides it, the keywords `jobs`, `scheduler`, `only` and
    `dry_run` apply too, and the result is a `ZooResult`.
    """
    if isinstance(model, str | os.PathLike) and is_recipe(model):
        return build_zoo(model, output, variants=variants, data=data, **options)
    return build_model(model, output, variants, data=data, **options)
