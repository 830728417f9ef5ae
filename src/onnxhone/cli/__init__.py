"""The command line: flags in, tables out. Each command's file has `declare(parser)` and `run(arguments)`."""

import argparse
import io
import sys
from collections.abc import Sequence

from onnxhone import __version__, progress
from onnxhone.cli import build, compare, completion, convert, inspect, slim
from onnxhone.cli.display import Display
from onnxhone.cli.outcome import COULD_NOT_RUN
from onnxhone.errors import OnnxhoneError
from onnxhone.report.figures import printable

COMMANDS = {
    "build": build,
    "convert": convert,
    "slim": slim,
    "compare": compare,
    "inspect": inspect,
    "completion": completion,
}
INTERRUPTED = 130


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxhone",
        description="Smaller, faster variants of an ONNX model, each shown to give the original's answers.",
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("-v", "--version", action="version", version=__version__)
        module.declare(command)
        command.set_defaults(run=module.run)
    return parser


def _write_utf8() -> None:
    """Windows would write redirected output in a legacy code page, which has few of the letters in models' names."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = make_parser().parse_args(words, argparse.Namespace(words=words))
    try:
        with Display() as display, progress.listening(display):
            status = int(arguments.run(arguments))
            sys.stdout.flush()
            return status
    except OnnxhoneError as error:
        complaint = str(error)
    except MemoryError:
        complaint = "out of memory\nhint: use smaller samples or shapes, or a larger machine"
    except OSError as error:
        complaint = f"{error}\nhint: check the room and the permissions of the output and of TMPDIR"
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception:  # Python's own status of 1 would read as a failed check.
        sys.excepthook(*sys.exc_info())
        complaint = "this is a fault in onnxhone\nhint: report it with the lines above"
    print(printable(f"error: {complaint}"), file=sys.stderr)
    return COULD_NOT_RUN
