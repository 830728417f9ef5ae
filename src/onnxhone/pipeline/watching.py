"""What a data script reads, found by watching it run. Python announces each file that it opens or lists."""

import ast
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnxhone
from onnxhone.samples.arrays.streams import Watcher, script_watcher
from onnxhone.scope import scoped

# These open files through Python. Other libraries, such as OpenCV, may read them unseen.
_SEEN_THROUGH = (sys.stdlib_module_names - {"ctypes", "multiprocessing", "concurrent", "sqlite3"}) | {"numpy", "PIL"}
_LISTINGS, _PROCESSES = ("os.listdir", "os.scandir"), ("subprocess.Popen", "os.system")
_SYSTEM = ("/dev", "/proc", "/sys")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "__pycache__"}
_TEXTS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".lst")
_LONGEST_TEXT = 2**24
_PATH_IN_TEXT = re.compile(r"""[^\s"',;|][^\t\r\n"',;|]*""")
_PLACEHOLDER = re.compile(r"[{%*?\[].*", re.DOTALL)


@dataclass
class Reads:
    files: set[Path] = field(default_factory=set)  # Those that it looked for in vain too.
    folders: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)
    suspected: set[Path] = field(default_factory=set)  # Files and folders that it may have read unseen.
    started_process: bool = False


_watched: list[Reads] = []


@cache
def _not_the_users() -> list[Path]:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders = (*libraries, site.getusersitepackages(), *onnxhone.__path__, *_SYSTEM)
    return [Path(folder).absolute() for folder in folders]


def _is_users(path: Path) -> bool:
    is_ours = any(part.startswith(".onnxhone") for part in path.parts)
    return _LIBRARY_FOLDERS.isdisjoint(path.parts) and not (is_ours or any(map(path.is_relative_to, _not_the_users())))


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watched:
        return
    reads = _watched[-1]
    reads.started_process |= event in _PROCESSES
    if (event == "open" or event in _LISTINGS) and not isinstance(arguments[0], int):
        with suppress(OSError, TypeError, ValueError):
            path = Path(os.fsdecode(arguments[0] or ".")).absolute()
            if event == "open":
                is_written = arguments[2] & os.O_WRONLY or arguments[2] & os.O_CREAT
                (reads.written if is_written else reads.files).add(path)
            elif "importlib" not in sys._getframe(1).f_globals.get("__name__", ""):  # It lists all of sys.path.
                reads.folders.add(path)


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # A hook cannot be removed.


def _own_modules(script: Path) -> dict[str, Path]:
    """Those that an earlier script imported too, since this one would get them without opening a file."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: Path(file).absolute() for name, file in files.items() if isinstance(file, str)}
    return {script.stem: script} | {name: path for name, path in paths.items() if _is_users(path) and path.is_file()}


def _imports_and_literals(file: Path) -> tuple[set[str], set[str]]:
    imports, literals = set(), set()
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imports |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imports.add(node.module)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                literals.add(node.value)
    return {name.partition(".")[0] for name in imports}, literals


def _named(texts: set[str], homes: set[Path]) -> Iterator[Path]:
    """What exists under these names. Of a pattern, such as photos/{number}.jpg, the folder counts."""
    too_wide = {above for home in (*homes, Path(os.path.expanduser("~"))) for above in (home, *home.parents)}  # noqa: PTH111
    for text in texts:
        head = _PLACEHOLDER.sub("", text)
        for name in {text, head.rpartition("/")[0]} - {""}:
            for path in (home / os.path.expanduser(name) for home in homes):  # noqa: PTH111  It never raises.
                with suppress(OSError, ValueError):
                    if path.exists() and path.resolve() not in too_wide:
                        yield path


def _suspects(reads: Reads, literals: set[str], homes: set[Path]) -> Iterator[Path]:
    """All that the script lists, spells out, or finds named in a text that it reads."""
    for folder in reads.folders:
        with suppress(OSError):
            yield from [file for file in folder.iterdir() if file.is_file() and not file.name.startswith(".")]
    yield from _named(literals, homes)
    for file in reads.files:
        with suppress(OSError):
            if file.suffix.lower() in _TEXTS and file.stat().st_size <= _LONGEST_TEXT:
                fields = set(_PATH_IN_TEXT.findall(file.read_text("utf-8-sig", "replace")))
                names = {name for text in fields for name in (text.strip(), *text.split()) if "." in name}
                yield from filter(Path.is_file, _named(names, homes | {file.parent}))


@contextmanager
def _watching(reads: Reads, script: Path) -> Iterator[None]:
    _listen()
    _watched.append(reads)
    try:
        yield
    finally:
        _watched.pop()
    modules, literals = _own_modules(script), set()
    for file in modules.values():
        imports, texts = _imports_and_literals(file)
        reads.libraries |= imports - {name.partition(".")[0] for name in modules}
        literals |= texts
    reads.files = {file for file in reads.files - reads.written if _is_users(file)} | set(modules.values())
    reads.folders = set(filter(_is_users, reads.folders))
    if reads.started_process or reads.libraries - _SEEN_THROUGH:
        reads.suspected |= set(filter(_is_users, _suspects(reads, literals, {Path.cwd(), script.parent})))


def watching(reads: Reads) -> AbstractContextManager[None]:
    """Add to `reads` what the block's scripts read, with their own modules and the libraries that those import."""
    watcher: Watcher = partial(_watching, reads)
    return scoped(script_watcher, watcher)
