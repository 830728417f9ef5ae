"""A build's report files."""

from pathlib import Path

from onnxhone.model.io.save import save_text
from onnxhone.pipeline.results import BuildResult
from onnxhone.report.as_json import build_json
from onnxhone.report.html import build_html


def write_reports(result: BuildResult, stem: Path) -> None:
    save_text(build_json(result), stem.with_name(f"{stem.name}.report.json"))
    save_text(build_html(result), stem.with_name(f"{stem.name}.report.html"))
