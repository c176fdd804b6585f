"""Loads what a user names as FILE.py:NAME: a strategy, a sampler or a service."""

import sys
from pathlib import Path
from types import ModuleType

from baton.request.errors import SetupError


def load_named(spec: str, param: str | None = None, as_program: bool = False) -> object:
    """The file is run afresh at each call. `param` names the setting in errors.

    A file that is loaded `as_program` has the process to itself: it can import its neighbours, it is imported under
    its own name, and what it raises keeps its traceback.
    """
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise SetupError(f"{spec!r} is not FILE.py:{'CLASS' if as_program else 'NAME'}", param)
    path = Path(file).resolve()
    if not path.is_file():
        raise SetupError(f"{file} does not exist", param)
    module = ModuleType(path.stem if as_program and path.stem not in sys.modules else f"baton_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up there
    if as_program:
        sys.path.insert(0, str(path.parent))
    try:
        # Not through importlib, whose cached bytecode can miss an edit that was made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        if as_program:
            raise
        raise SetupError(f"cannot load {file}: {type(error).__name__}: {error}", param) from error
    if not hasattr(module, name):
        raise SetupError(f"{file} does not define {name!r}", param)
    return getattr(module, name)
