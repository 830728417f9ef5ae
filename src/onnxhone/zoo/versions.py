"""The versions of the libraries and runtimes that a variant was made with."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from onnxhone.errors import OnnxhoneError

# Those that bear on the samples, the file or the verdict, by the names under which they are imported.
_OURS = ("numpy", "onnx", "onnx_ir", "onnxruntime", "PIL", "soundfile", "soxr", "tokenizers", "transformers")


@cache
def _distributions() -> Mapping[str, list[str]]:
    from importlib.metadata import packages_distributions

    return packages_distributions()


def packages_behind(imported: Iterable[str]) -> set[str]:
    """Our libraries and these, each as MODULE:DISTRIBUTION."""
    return {f"{module}:{name}" for module in {*_OURS, *imported} for name in _distributions().get(module, ())}


def package_version(package: str) -> str | None:
    """None where the module is not installed, as on a cluster's client, and empty if it now has another source."""
    from importlib.metadata import PackageNotFoundError, version
    from importlib.util import find_spec

    module, _, name = package.partition(":")
    try:
        return version(name)
    except PackageNotFoundError:
        return None if find_spec(module) is None else ""


def runtime_version(target: str, home: Path) -> str | None:
    """As a job in that folder would find it. None where it is not installed, as on a cluster's client."""
    from onnxhone.targets.runtimes import version_in
    from onnxhone.targets.table import TARGETS

    try:
        runner = (TARGETS[target].child or TARGETS[target].device) if target in TARGETS else None
        return version_in(runner, home) if runner else None
    except OnnxhoneError:
        return None
