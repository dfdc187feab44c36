"""Finds the user's source files that a recipe imports."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from ray_ddp.errors import InputError
from ray_ddp.utils.reachable import is_users_file

MAX_FILES, MAX_BYTES = 5000, 50 << 20
DYNAMIC_IMPORTS = {"import_module", "__import__"}  # with which any file of a package may be used


def root_of(module: ModuleType | None) -> Path | None:
    """Returns the folder from which a module of the user's own is imported."""
    if module is None:
        return None
    file = getattr(module, "__file__", None)
    if file is None:
        return Path.cwd() if module.__name__ == "__main__" else None
    path = Path(file).absolute()
    root = path.parents[module.__name__.count(".") + (path.name == "__init__.py")]
    return root if is_users(path, root) else None


@functools.cache  # every `fit` asks it of thousands of loaded modules
def is_users(file: str | Path, root: Path) -> bool:
    """Tells whether it is a Python file of the user's own under `root`."""
    path = Path(file)
    return is_users_file(str(file)) and path.suffix == ".py" and path.is_relative_to(root)


def loaded_files(root: Path) -> list[Path]:
    """Returns the files under `root` of all the modules that this process has imported."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    return [Path(file) for file in files if file and is_users(file, root)]


def files_of(root: Path, module: str) -> list[Path]:
    """Returns the files that importing a module by its dotted name runs."""
    parts = module.split(".")
    places = (root.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))
    files = (file for at in places for file in (at / "__init__.py", Path(f"{at}.py")))
    return [file for file in files if is_users(file, root) and file.is_file()]


def read_sources(
    root: Path, files: Iterable[Path], whole_packages: bool, script: Path | None = None
) -> dict[str, bytes]:
    """Returns the files and all that they import, also inside functions, by their relative paths.

    Only of the `script` does the main block count. Raises InputError if that is too much.
    """
    contents: dict[str, bytes] = {}
    seen: set[str] = set()
    first, listed = list(files), {""}
    waiting, size = list(first), 0
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root)
        if name.as_posix() in contents or not path.is_file():
            continue
        source = contents[name.as_posix()] = path.read_bytes()
        size += len(source)
        if len(contents) > MAX_FILES or size > MAX_BYTES:
            raise InputError(
                f"the recipe imports more than {MAX_FILES} files or {MAX_BYTES >> 20} MB from "
                f"{root}. Install that code as a package instead."
            )
        imported = _imports(source, name.parts[:-1], path == script)
        if not whole_packages and DYNAMIC_IMPORTS & imported:
            return read_sources(root, first, True, script)
        for module in (imported | {name.parts[0]}) - seen:
            seen.add(module)
            waiting += files_of(root, module)
            if whole_packages and (package := module.partition(".")[0]) not in listed:
                listed.add(package)
                waiting += (each for each in (root / package).rglob("*.py") if is_users(each, root))
    return contents


@functools.lru_cache(MAX_FILES)  # a sweep bundles the same files for every run
def _imports(source: bytes, package: tuple[str, ...], is_main: bool) -> frozenset[str]:
    """Returns the modules that a file may import, and those of DYNAMIC_IMPORTS that it names."""
    names: list[str] = []
    for node in _nodes(source, is_main):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            parent = [*base, *filter(None, [node.module])]
            names += (".".join([*parent, alias.name]) for alias in node.names)
        elif (used := getattr(node, "attr", getattr(node, "id", ""))) in DYNAMIC_IMPORTS:
            names.append(used)
    return frozenset(names)


def _nodes(source: bytes, is_main: bool) -> Iterator[ast.AST]:
    """Leaves out what only runs when the file is a script, unless it `is_main`."""
    with contextlib.suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            parts: list[ast.stmt] = [statement]
            if (
                not is_main
                and isinstance(statement, ast.If)
                and ast.unparse(statement.test) == "__name__ == '__main__'"
            ):
                parts = statement.orelse
            for part in parts:
                yield from ast.walk(part)
