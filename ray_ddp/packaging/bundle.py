"""A recipe and its sibling modules as one zip: sent to workers, and kept in the run folder."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

import cloudpickle

from ray_ddp.checkpoint.code import CODE, INDEX, PICKLE
from ray_ddp.data.cache import cache_root
from ray_ddp.errors import InputError
from ray_ddp.packaging.resolve import find_recipe, is_file_spec, split_spec
from ray_ddp.reachable import is_users_file
from ray_ddp.recipe import Recipe

MAX_FILES, MAX_BYTES = 5000, 50 << 20
MAX_KEPT_PICKLE = 1 << 20  # a larger one has captured its data, which a run folder leaves out

_roots: set[Path] = set()  # from which bundles have been imported


def bundle_spec(spec: str, module: ModuleType) -> bytes:
    where, attribute = split_spec(spec)
    if is_file_spec(where):
        file = Path(str(module.__file__))
        return _pack(f"{file.name}:{attribute}", file.parent, [file], None)
    root = _root_of(module)
    return _pack(spec, root, _whole(root, where.split(".")[0]) if root else [], None)


def bundle_object(recipe: Recipe, for_workers: bool) -> bytes:
    """Functions from a script or notebook go by value; those from modules go with the module."""
    values = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    homes = (getattr(value, "__module__", "") for value in (recipe.model, recipe.data))
    root = next(filter(None, (_root_of(sys.modules.get(home)) for home in homes)), None)
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    files = [Path(file) for file in loaded if root and file and _is_users(file, root)]
    if for_workers:
        try:
            return _pack(None, root, files, cloudpickle.dumps(values))
        except Exception as error:
            raise InputError(
                f"the recipe cannot be sent to workers ({error}). Create such objects inside its "
                "data() or model(), or pass launcher='inline'."
            ) from None
    for kept in (values, {**values, "data": _data_not_kept}):
        with contextlib.suppress(Exception):  # the run can train without it
            pickler = _Pickler(buffer := io.BytesIO())
            pickler.dump(kept)
            if buffer.tell() <= MAX_KEPT_PICKLE or kept is not values:
                return _pack(None, root, files, buffer.getvalue(), pickler.functions())
    return _pack(None, None, [], None)


class _Pickler(cloudpickle.Pickler):
    """Also takes a digest of the functions, since the same recipe never pickles the same twice."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._seen: set[str] = set()

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            constants = [
                sorted(map(repr, each)) if isinstance(each, frozenset) else each
                for each in value.co_consts
                if not isinstance(each, CodeType)
            ]
            self._seen.add(repr((value.co_code, value.co_names, constants)))
        return super().reducer_override(value)

    def functions(self) -> str:
        return hashlib.sha256(repr(sorted(self._seen)).encode()).hexdigest()[:16]


def _data_not_kept(_path: object) -> NoReturn:
    raise InputError("this run's recipe held its data in memory. Pass its code as --recipe.")


def _root_of(module: ModuleType | None) -> Path | None:
    """The folder from which a module of the user's own is imported."""
    if module is None:
        return None
    file = getattr(module, "__file__", None)
    if file is None:
        return Path.cwd() if module.__name__ == "__main__" else None
    path = Path(file).absolute()
    root = path.parents[module.__name__.count(".") + (path.name == "__init__.py")]
    return root if _is_users(path, root) else None


@functools.cache  # every `fit` asks it of thousands of loaded modules
def _is_users(file: str | Path, root: Path) -> bool:
    if not is_users_file(os.fspath(file)):
        return False
    return Path(file).suffix == ".py" and Path(file).is_relative_to(root)


def _whole(root: Path, name: str) -> list[Path]:
    single = root / f"{name}.py"
    found = [single] if single.is_file() else (root / name).rglob("*.py")
    return [path for path in found if _is_users(path, root)]


def _with_imports(root: Path, files: Iterable[Path]) -> dict[Path, bytes]:
    """Reads the import statements, which also finds modules imported inside functions."""
    contents: dict[Path, bytes] = {}
    seen: set[str] = set()
    waiting, size = list(files), 0
    while waiting:
        if (path := waiting.pop()) in contents or not path.is_file():
            continue
        contents[path] = path.read_bytes()
        size += len(contents[path])
        if len(contents) > MAX_FILES or size > MAX_BYTES:
            raise InputError(
                f"the recipe imports more than {MAX_FILES} files or {MAX_BYTES >> 20} MB from "
                f"{root}. Install that code as a package instead."
            )
        for name in _imported_names(contents[path]) - seen:
            seen.add(name)
            waiting += _whole(root, name)
    return contents


@functools.lru_cache(MAX_FILES)  # a sweep bundles the same files for every run
def _imported_names(source: bytes) -> frozenset[str]:
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return frozenset(name.split(".")[0] for name in names)


def _pack(
    spec: str | None,
    root: Path | None,
    files: list[Path],
    pickled: bytes | None,
    functions: str | None = None,
) -> bytes:
    index = {"spec": spec, "root": root and str(root)}
    members = {INDEX: json.dumps(index | ({"functions": functions} if functions else {})).encode()}
    if pickled:
        members[PICKLE] = pickled
    if root:
        for path, content in _with_imports(root, files).items():
            members[CODE + path.relative_to(root).as_posix()] = content
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def open_bundle(bundle: bytes) -> Recipe:
    """Runs the code in it, from where it was written if the same files are there."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        index = json.loads(archive.read(INDEX))
        pickled = archive.read(PICKLE) if PICKLE in archive.namelist() else None
        code = [name for name in archive.namelist() if name.startswith(CODE)]
        root = Path(index["root"] or ".")
        if not all(_holds(root / name.removeprefix(CODE), archive.read(name)) for name in code):
            root = _unpack(archive, code, hashlib.sha256(bundle).hexdigest()[:20])
    _import_from(root, {name.split("/")[1].removesuffix(".py") for name in code})
    if pickled:
        return Recipe(**cloudpickle.loads(pickled))
    if index["spec"] is None:
        raise InputError("this run's recipe could not be stored. Pass it as --recipe.")
    in_file = is_file_spec(split_spec(index["spec"])[0])
    return find_recipe(str(root / index["spec"]) if in_file else index["spec"])[0]


def recipes_modules() -> list[ModuleType]:
    """Returns the loaded modules of recipes and their siblings, which other processes may lack."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    loaded = {name: module for name, module in list(sys.modules.items()) if module}
    files = {name: vars(module).get("__file__") for name, module in loaded.items()}
    return [
        loaded[name]
        for name, file in files.items()
        if name in by_value or (file and any(_is_users(file, root) for root in _roots))
    ]


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _unpack(archive: zipfile.ZipFile, names: list[str], digest: str) -> Path:
    target = cache_root() / "recipes" / digest
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            archive.extractall(staging, names)
            with contextlib.suppress(OSError):  # another worker was first
                Path(staging, CODE).rename(target)
    return target


def _import_from(root: Path, names: set[str]) -> None:
    """Two runs may each have a `model.py`. One that an earlier bundle brought makes way."""
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in names - {"__main__"}:
            home = Path(getattr(module, "__file__", None) or root)
            if not home.is_relative_to(root) and any(map(home.is_relative_to, _roots)):
                del sys.modules[name]
    if names:
        _roots.add(root)
        sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
