"""Every command and Python verb beside its peers: time and peak memory, then agreement, speed-up and size.

    pip install onnxslim onnxsim onnxscript onnxconverter-common nncf
    python benchmarks/run.py --samples FOLDER [MODEL...]

A model is one of the public ones by name, hf://OWNER/REPO/FILE, a file, or a folder with model.onnx and calib/.
The samples are photos, texts or arrays; half calibrate, and the rest judge. Needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from jobs import JOBS, OURS, OURS_IN_PYTHON, Arguments
from models import PUBLIC

# No tool reports to its makers.
ENVIRONMENT = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true"}
HEADINGS = ("Model", "Job", "Tool", "Seconds", "Peak MB", "Agreement", "Speed-up", "Size", "Nodes", "Faults")


def python(*arguments: object) -> str:
    """In a process of its own, so that this one stays small: a child's peak memory starts at its parent's."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode > 1 or not done.stdout:
        raise ChildProcessError(done.stderr.strip())
    return done.stdout


def cost(arguments: Arguments, folder: Path, most_seconds: float) -> tuple[float, float] | str:
    """The seconds and peak megabytes of a whole process, or why there are none."""
    quiet, started = subprocess.DEVNULL, time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet, cwd=folder, env=ENVIRONMENT)
    watchdog = threading.Timer(most_seconds, child.kill)
    watchdog.start()
    _, status, usage = os.wait4(child.pid, 0)
    seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    watchdog.cancel()
    if child.returncode:
        return f"over {most_seconds:g}" if seconds >= most_seconds else "failed"
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def judged(model: str, output: Path, test: Path) -> list[str]:
    try:
        data = ["--data", test] * test.exists()
        (found,) = json.loads(python("-m", "onnxhone", "compare", model, output, *data, "--json"))["comparisons"]
        operators = json.loads(python("-m", "onnxhone", "inspect", output, "--json"))["models"][0]["operators"]
    except ChildProcessError:
        return ["", "", "", "", "unreadable"]
    figures = ((found["agreement"], ".3f"), (found["speedup"], ".2f"), (found["size"], ".2f"))
    faults = ["breaks the contract or the checker"] * bool(found["faults"]) + ["does not run"] * (not found["speedup"])
    nodes = sum(operators.values()) - operators.get("Constant", 0)
    return [*("" if value is None else format(value, form) for value, form in figures), str(nodes), "; ".join(faults)]


def print_row(*cells: str) -> None:
    print("|", " | ".join([*cells, *[""] * (len(HEADINGS) - len(cells))]), "|", flush=True)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    samples = [options.samples] if options.samples else []
    model = python(Path(__file__).with_name("models.py"), name, folder, *samples).strip()
    inputs = {"model": model, "calib": folder / "calib", "test": folder / "test"}
    if samples and not inputs["test"].exists():
        print(f"{name} does not take these samples, so only the jobs that need none run", file=sys.stderr)
    for job in options.jobs:
        needs_samples = any("{calib}" in word or "{test}" in word for word in JOBS[job][OURS])
        for tool, words in JOBS[job].items():
            if (needs_samples and not inputs["test"].exists()) or tool not in (options.tools or [tool]):
                continue
            runs, verdict = [], []
            for turn in range(options.repeat):
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    out = Path(scratch, "out.onnx")
                    runs.append(cost([word.format(out=out, **inputs) for word in words], Path(scratch), options.limit))
                    written = next(Path(scratch).glob("out.onnx.d/*.int8.onnx"), out)
                    is_judged = options.judge and not turn and tool != OURS_IN_PYTHON
                    if is_judged and written.exists() and runs[0] != "failed":
                        verdict = judged(model, written, inputs["test"])
            best = min((run for run in runs if not isinstance(run, str)), default=None)
            costs = [str(runs[0]), ""] if best is None else [f"{best[0]:.2f}", f"{best[1]:.0f}"]
            print_row(Path(name).stem, job, tool, *costs, *verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(PUBLIC), metavar="MODEL", help=", ".join(PUBLIC))
    parser.add_argument("--samples", metavar="FOLDER", help="without it, only the jobs that need none run")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tools", nargs="+", choices=sorted({tool for tools in JOBS.values() for tool in tools}))
    parser.add_argument("--repeat", type=int, default=1, help="report the fastest of this many runs")
    parser.add_argument("--limit", type=float, default=600, metavar="SECONDS", help="for one run (600)")
    parser.add_argument("--no-judge", action="store_false", dest="judge", help="measure only time and memory")
    options = parser.parse_args()
    if options.samples and not Path(options.samples).exists():
        parser.error(f"{options.samples} does not exist")
    print_row(*HEADINGS)
    print_row(*["---"] * 3, *["--:"] * 6, "---")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            try:
                measure(name, Path(folder), options)
            except ChildProcessError as error:
                print(f"cannot prepare {name}: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
