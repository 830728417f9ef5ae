"""The targets by name: the `TARGETS` of each file in known/."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.options import Options
from onnxhone.targets import known, releases
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.runtimes import Runtime, greeting_of, version_of
from onnxhone.targets.target import PAIRWISE_SAFE_LIMIT, Feature, Lowering, Target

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


def _at_version(name: str, version: str) -> Target:
    """Held to what that version of its runtime loads."""
    target, wanted = TARGETS[name], releases.parse(version)
    if target.newer:
        return target.newer[1] if wanted >= target.newer[0] else target
    if not target.follows_ort:
        raise OnnxhoneError(f"nothing is known of older versions of {name}'s runtime", "leave out --runtime-version")
    found = releases.abilities(wanted)
    opset, ir_version = (min(target.rules.opset or found.opset, found.opset), target.rules.ir_version)
    return replace(
        target,
        rules=replace(target.rules, opset=opset, ir_version=min(ir_version or found.ir_version, found.ir_version)),
        packed_bits=target.packed_bits & found.packed_bits,
        lacks=target.lacks | (frozenset() if found.packs_bias else {Feature.PACKED_BIAS}),
        lowerings=target.lowerings - (frozenset() if found.rotates_heads else {Lowering.FUSE_ROTARY}),
        release=found.release,
    )


def _located(target: Target) -> Target:
    """With its device or that one's emulator, if this machine has either."""
    if target.child:
        version_of(target.child)
    if target.hardware is None or target.device is None:
        return target
    libraries = [str(library.absolute()) for library in target.ort.libraries]
    device = replace(target.device, command=(*target.device.command, *libraries))
    try:
        emulated = greeting_of(device).emulated
    except OnnxhoneError as error:
        if target.hardware.is_required:
            raise
        return replace(target, remedy=f"{error.cause.rstrip('.')}. To run it there, {device.install}")
    return replace(target, emulator=device) if emulated else replace(target, child=device)


def targets_of(options: Options) -> list[Target]:
    """With the ONNX Runtime that the options ask for. A missing runtime or provider stops the job here."""
    targets, libraries = find_targets(options.target) or find_targets("ort"), options.custom_op_library
    if options.runtime_version is not None:
        targets = [_at_version(target.name, options.runtime_version) for target in targets]
    ort = OnnxRuntime(
        options.providers,
        [Path(path) for path in (libraries if isinstance(libraries, list | tuple) else [libraries])],  # type: ignore[arg-type]
        avoid_saturation=min(target.weight_limit for target in targets) > PAIRWISE_SAFE_LIMIT,
        fuses_qdq=not all(Lowering.QUANTIZE_EVERY_NODE in target.lowerings for target in targets),
    )
    targets = [replace(target, ort=ort) for target in targets]
    return list(map(_located, targets)) if options.check else targets
