"""Write src/onnxhone/targets/releases.json from what each release of ONNX Runtime says of itself.

After a new release, add it to RELEASES and run this with uv on the PATH. Given a path, it surveys the installed one.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = """1.16.0 1.17.0 1.18.0 1.19.0 1.20.0 1.21.0 1.22.0 1.23.0 1.24.1 1.25.0 1.26.0 1.27.0 1.28.0 1.29.0
    1.30.0 1.31.0 1.32.0""".split()  # noqa: SIM905
TABLE = Path(__file__).parents[1] / "src/onnxhone/targets/releases.json"


def loads(ir_version, domain, opset):
    import onnxruntime
    from onnx.parser import parse_model

    imports = ", ".join(f'"{name}": {version}' for name, version in ({"": 13} | {domain: opset}).items())
    body = "g (float[1] x) => (float[1] y) {y = Relu(x)}"
    model = parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {body}")
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception:
        return False
    return True


def survey():
    """Facts as (subject, trait). The trait is empty for the subject itself."""
    from onnxruntime.capi import _pybind_state as state

    facts = {(f"IR {version}", "") for version in range(3, 30) if loads(version, "", 13)}
    for domain in ("", "ai.onnx.ml", "com.microsoft"):
        facts |= {(f"opset {domain}:{version}", "") for version in range(1, 40) if loads(8, domain, version)}
    kernels = {}
    for kernel in state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels.setdefault((kernel.domain, kernel.op_name), []).append(kernel)
    for schema in state.get_all_operator_schema():
        subject, since = f"{schema.domain}:{schema.name}:{schema.since_version}", schema.since_version
        traits = {"", *(f"@{name}" for name in schema.attributes), *(f"#{slot}" for slot in range(len(schema.inputs)))}
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        sides = {"i": schema.inputs, "o": schema.outputs}
        slots = {f"{side}{slot}": each.typeStr for side in sides for slot, each in enumerate(sides[side])}
        sources = {name: slot for slot, name in reversed(slots.items()) if slot[0] == "i"}
        traits |= {f"{slot}~{sources[name]}" for slot, name in slots.items() if slot[0] == "o" and name in sources}
        for kernel in kernels.get((schema.domain, schema.name), ()):
            low, high = kernel.version_range
            if low == since or low < since <= high < 2**31 - 1:  # As the runtime matches them.
                traits.add("kernel")
                for slot, name in slots.items():
                    types = kernel.type_constraints.get(name, allowed.get(name, ()))
                    traits |= {f"{slot}={kind[7:-1]}" for kind in types if kind.startswith("tensor(")}
        facts |= {(subject, trait) for trait in traits}
    return sorted(facts)


def facts_of(release):
    numpy = "numpy<2" if release < "1.19" else "numpy"
    with tempfile.TemporaryDirectory() as folder:
        packages = [word for name in (f"onnxruntime=={release}", "onnx", numpy) for word in ("--with", name)]
        command = [
            "uv",
            "run",
            "-q",
            "--no-project",
            "--isolated",
            "-p",
            "3.11",
            *packages,
            __file__,
            f"{folder}/facts",
        ]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        return set(map(tuple, json.loads(Path(folder, "facts").read_bytes())))


def joined(traits):
    """Slots that take the same types are listed together."""
    types, slots = {}, {}
    for slot, _, kind in (trait.partition("=") for trait in traits if "=" in trait):
        types.setdefault(slot, []).append(kind)
    for slot, kinds in types.items():
        slots.setdefault(",".join(kinds), []).append(slot)
    typed = (f"{','.join(alike)}={kinds}" for kinds, alike in slots.items())
    return " ".join([*(trait for trait in traits if "=" not in trait), *typed])


def write_table():
    first = {}  # Of the unbroken run of releases that ends with the newest.
    for release in RELEASES:
        first = {fact: first.get(fact, release.rpartition(".")[0]) for fact in facts_of(release)}
    table = {}
    for (subject, trait), release in sorted(first.items()):
        table.setdefault(subject, {}).setdefault(release, []).append(trait or "*")
    rows = (
        f"{json.dumps(subject)}: {json.dumps({release: joined(row[release]) for release in sorted(row)})}"
        for subject, row in table.items()
    )
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[1]).write_text(json.dumps(survey()))
    else:
        write_table()
