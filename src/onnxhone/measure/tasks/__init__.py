"""What agreement means, by task: a file for each says how it is recognized, tallied and described."""

from importlib import import_module
from pkgutil import iter_modules

from onnxhone.measure.tasks.reading import Task

_FILES = {found.name: import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)}
_FOUND: dict[str, Task] = {name: file.TASK for name, file in _FILES.items() if hasattr(file, "TASK")}
SINGLE_OUTPUT = dict(sorted(_FOUND.items(), key=lambda entry: entry[1].order))
TASKS = ("detect", *SINGLE_OUTPUT)  # That one reads several outputs at once, and comes before them all.
