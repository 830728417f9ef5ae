"""The targets by name: the `TARGETS` of each file in known/."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.options import Options
from onnxhone.targets import known
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.runtimes import Runtime, version_of
from onnxhone.targets.target import PAIRWISE_SAFE_LIMIT, Target

_FILES = [import_module(f"{known.__name__}.{found.name}") for found in iter_modules(known.__path__)]
TARGETS: dict[str, Target] = {target.name: target for file in _FILES for target in file.TARGETS}


def _installed_version(runtime: Runtime) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", version_of(runtime))))
    except OnnxhoneError:
        return ()


def _find_target(name: str) -> Target:
    """The table for the installed version of its runtime, or for the oldest if there is none."""
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    child, newer = TARGETS[name].child, TARGETS[name].newer
    return newer[1] if child and newer and _installed_version(child) >= newer[0] else TARGETS[name]


def find_targets(names: Texts) -> list[Target]:
    return list(map(_find_target, names_in(names)))


def targets_of(options: Options) -> list[Target]:
    """With the ONNX Runtime that the options ask for. A missing runtime or provider stops the job here."""
    targets, libraries = find_targets(options.target) or find_targets("ort"), options.custom_op_library
    ort = OnnxRuntime(
        options.providers,
        [Path(path) for path in (libraries if isinstance(libraries, list | tuple) else [libraries])],  # type: ignore[arg-type]
        avoid_saturation=min(target.weight_limit for target in targets) > PAIRWISE_SAFE_LIMIT,
    )
    for child in filter(None, (target.child for target in targets if options.check)):
        version_of(child)
    return [replace(target, ort=ort) for target in targets]
