"""A recipe and its sibling modules as one zip: sent to workers, and kept in the run folder."""

import contextlib
import dataclasses
import hashlib
import io
import json
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from ray_ddp.checkpoint.code import CODE, INDEX, PICKLE
from ray_ddp.data.cache import cache_root, make_private, make_private_folder, open_private
from ray_ddp.errors import InputError
from ray_ddp.packaging.literals import without_secrets
from ray_ddp.packaging.pickling import pickle_for_storage, pickle_for_workers, unpickle
from ray_ddp.packaging.resolve import find_recipe, is_file_spec, split_spec
from ray_ddp.packaging.sources import (
    DYNAMIC_IMPORTS,
    files_of,
    is_users,
    loaded_files,
    read_sources,
    root_of,
)
from ray_ddp.recipe import Batch, Recipe
from ray_ddp.script.spec import Script
from ray_ddp.store.run import Document
from ray_ddp.utils.reachable import is_users_file
from ray_ddp.utils.redaction import redacted_command

_roots: set[Path] = set()  # from which bundles have been imported


def bundle_for_workers(recipe: Recipe | Script, spec: str | None) -> bytes:
    """Packs all that the recipe may need, secrets and data too. `spec` is None for an object.

    Functions from a script or notebook go by value, and those from modules go with the module.
    """
    if isinstance(recipe := as_packed(recipe), Script):
        return bundle_script(recipe, for_storage=False)
    if spec is not None:
        spec, root, files = _located(spec)
        return _pack({"spec": spec}, root, read_sources(root, files, True) if root else {})
    try:
        pickled = pickle_for_workers(_fields(recipe))
    except Exception as error:
        raise InputError(
            f"the recipe cannot be sent to workers ({error}). Create such objects inside its "
            "data() or model(), or pass launcher='inline'."
        ) from None
    root = _home(recipe)
    sources = read_sources(root, loaded_files(root), True) if root else {}
    return _pack({"spec": None}, root, sources, pickled)


def bundle_for_storage(recipe: Recipe, spec: str | None, digests: Mapping[str, str]) -> bytes:
    """Packs the code that the recipe uses, without secrets or samples, for its run folder."""
    index: dict[str, object] = {"spec": None, "digests": digests}
    files: list[Path] = []
    root, pickled, whole_packages = None, None, False
    if spec is not None:
        index["spec"], root, files = _located(spec)
    else:
        with contextlib.suppress(Exception):  # the run can train without it
            pickled, private, modules, index["functions"] = pickle_for_storage(_fields(recipe))
            index["private"] = private and _keep_private(private)
            root, whole_packages = _home(recipe), bool(DYNAMIC_IMPORTS & modules)
            files = [file for module in modules if root for file in files_of(root, module)]
            files += loaded_files(root) if root and whole_packages else []
    sources = read_sources(root, files, whole_packages) if root else {}
    return _pack(
        index, root, {name: without_secrets(each) for name, each in sources.items()}, pickled
    )


def as_packed(recipe: Recipe | Script) -> Recipe | Script:
    """A function with the user's own loop travels as a recipe's `model` and `data` would."""
    if isinstance(recipe, Script) and recipe.function and not recipe.file:
        function: Callable[..., Batch] = recipe.function
        return Recipe(data=function, model=function)
    return recipe


def bundle_script(script: Script, for_storage: bool) -> bytes:
    """Packs a script's file with all of the user's that it imports."""
    assert script.file
    root, words = script.file.parent, shlex.join(redacted_command(script.arguments))
    sources = read_sources(root, [script.file], not for_storage, script.file)
    index: dict[str, object] = {"spec": None, "script": script.file.name}
    if not for_storage:
        return _pack(index | {"arguments": script.arguments}, root, sources)
    index |= {"arguments": words, "digests": {"its arguments": words}}
    return _pack(index, root, {name: without_secrets(each) for name, each in sources.items()})


def _fields(recipe: Recipe) -> dict[str, object]:
    return {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}


def _home(recipe: Recipe) -> Path | None:
    homes = (getattr(value, "__module__", "") for value in (recipe.model, recipe.data))
    return next(filter(None, (root_of(sys.modules.get(home)) for home in homes)), None)


def _located(spec: str) -> tuple[str, Path | None, list[Path]]:
    """Returns a recipe's spec inside a bundle, its root and its files. It has been imported."""
    where, attribute = split_spec(spec)
    if is_file_spec(where):
        file = Path(where).expanduser().absolute()
        return f"{file.name}:{attribute}", file.parent, [file]
    root = root_of(sys.modules.get(where))
    return spec, root, files_of(root, where) if root else []


def _pack(
    index: Mapping[str, object],
    root: Path | None,
    sources: Mapping[str, bytes],
    pickled: bytes | None = None,
) -> bytes:
    members = {CODE + name: content for name, content in sources.items()}
    members[INDEX] = json.dumps({**index, "root": root and str(root)}, sort_keys=True).encode()
    if pickled:
        members[PICKLE] = pickled
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _private_file(sha256: str) -> Path:
    return cache_root() / "recipes" / f"{sha256}.pkl"


def _keep_private(content: bytes) -> str:
    """Puts a pickle that has samples into the user's cache, and returns its checksum."""
    sha256 = hashlib.sha256(content).hexdigest()
    if _read_private(sha256) is None:
        with contextlib.suppress(OSError):
            make_private_folder((file := _private_file(sha256)).parent)
            with open(file, "wb", opener=open_private) as opened:
                opened.write(content)
    return sha256


def _read_private(sha256: str) -> bytes | None:
    with contextlib.suppress(OSError):
        content = _private_file(sha256).read_bytes()
        return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None


def open_script(bundle: bytes) -> Script:
    """Returns the script of a bundle for workers."""
    index, root, pickled = _opened(bundle)
    if pickled:
        return Script(function=unpickle(pickled)["model"])
    return Script(root / index["script"], index["arguments"])


def spec_in(bundle: bytes, spec: str) -> str | None:
    """Returns a --recipe for the bundle's code: `spec` unless its files have been edited since.

    Returns None for the bundle of an object.
    """
    index, root, pickled = _opened(bundle)
    is_copy = root != Path(index["root"] or ".") and is_file_spec(split_spec(spec)[0])
    return None if pickled else str(root / index["spec"]) if is_copy else spec


def open_bundle(bundle: bytes) -> Recipe:
    """Runs the code in it."""
    index, _, pickled = _opened(bundle)
    if pickled:
        own = _read_private(index["private"]) if index.get("private") else None
        return Recipe(**unpickle(own or pickled))
    if (spec := unpacked_spec(bundle)) is None:
        raise InputError("this run's recipe could not be stored. Pass it as --recipe.")
    return find_recipe(spec)[0]


def unpacked_spec(bundle: bytes) -> str | None:
    """Returns the --recipe by which `open_bundle` finds its recipe, or None for an object."""
    index, root, _ = _opened(bundle)
    if (spec := index["spec"]) is None:
        return None
    return str(root / spec) if is_file_spec(split_spec(spec)[0]) else spec


def _opened(bundle: bytes) -> tuple[Document, Path, bytes | None]:
    """Makes the files importable, from where they were written if the same ones are there."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        index = json.loads(archive.read(INDEX))
        pickled = archive.read(PICKLE) if PICKLE in archive.namelist() else None
        code = [name for name in archive.namelist() if name.startswith(CODE)]
        root = Path(index["root"] or ".")
        if not all(_holds(root / name.removeprefix(CODE), archive.read(name)) for name in code):
            root = _unpack(archive, code, hashlib.sha256(bundle).hexdigest()[:20])
    _import_from(root, {name.split("/")[1].removesuffix(".py") for name in code})
    return index, root, pickled


@contextlib.contextmanager
def own_modules_kept() -> Iterator[None]:
    """Has the caller's own modules win again over those of the bundles that the block opens."""
    path, modules, roots = list(sys.path), dict(sys.modules), set(_roots)
    try:
        yield
    finally:
        # Behind the caller's, for what the stored functions import when they are called.
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        for name in sys.modules.keys() - modules.keys():
            if _is_from(sys.modules[name], _roots - roots):
                own = PathFinder.find_spec(name.partition(".")[0], path)
                if own and not any(
                    Path(own.origin or "").is_relative_to(r) for r in _roots - roots
                ):
                    del sys.modules[name]
        sys.modules.update({n: m for n, m in modules.items() if sys.modules.get(n) is not m})


def recipes_modules() -> list[ModuleType]:
    """Returns the loaded modules of recipes and their siblings, which other processes may lack."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    loaded = [(name, module) for name, module in list(sys.modules.items()) if module]
    return [module for name, module in loaded if name in by_value or _is_from(module, _roots)]


def _is_from(module: ModuleType | None, roots: set[Path]) -> bool:
    file = module and vars(module).get("__file__")
    return bool(file) and any(is_users(file, root) for root in roots)


def _holds(path: Path, content: bytes) -> bool:
    try:
        return content in (own := path.read_bytes(), without_secrets(own))
    except OSError:
        return False


def _unpack(archive: zipfile.ZipFile, names: list[str], digest: str) -> Path:
    target = cache_root() / "recipes" / digest
    if not target.exists():
        make_private_folder(target.parent)
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            archive.extractall(staging, names)
            make_private(Path(staging))
            with contextlib.suppress(OSError):  # another worker was first
                Path(staging, CODE).rename(target)
    return target


def _import_from(root: Path, names: set[str]) -> None:
    """Has the bundle's modules take the place of others of the user's with the same names."""
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in names - {"__main__"}:
            file = getattr(module, "__file__", None) or next(
                iter(getattr(module, "__path__", ())), ""
            )
            if file and is_users_file(file) and not Path(file).is_relative_to(root):
                del sys.modules[name]
    if names:
        _roots.add(root)
        sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
