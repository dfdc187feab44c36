"""Pickles a recipe: whole for its workers, and for its run folder without secrets or samples."""

import collections
import contextlib
import dis
import functools
import hashlib
import importlib
import io
import json
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch

from ray_ddp.checkpoint.migrations import RENAMED
from ray_ddp.packaging.captured import (
    DATA_LEFT_OUT,
    MAX_ATTRIBUTES,
    PASS_THE_RECIPE,
    CallbacksLeftOut,
    LeftOut,
    Samples,
    data_left_out,
    may_be_samples,
    shape_of,
    variables_read,
)
from ray_ddp.packaging.digests import named_values
from ray_ddp.packaging.literals import secrets_of
from ray_ddp.utils.reachable import is_users_file
from ray_ddp.utils.redaction import REDACTED, WORDS, is_secret, redacted, redactor, secrets_under

# The fields that no model needs, each with what takes its place if it captures samples.
DATA_FIELDS = {
    "data": data_left_out,
    "sample_weights": data_left_out,
    "scheduler": data_left_out,
    "schedule": data_left_out,
    "callbacks": [CallbacksLeftOut()],
}
MAX_PRIVATE_DATA, MAX_PRIVATE = 1 << 20, 64 << 20  # of the user's own copy, with `data` and without
SECRET_LEFT_OUT = (
    "this run's recipe uses a value that has the name of a secret, and was not stored."
)
MIN_ENVIRONMENT_VALUE = 8  # a shorter one is as likely to be equal by chance
SYSTEM_VARIABLES = re.compile(
    r"USER(NAME)?|LOGNAME|HOSTNAME|LANG(UAGE)?|(COLOR)?TERM|(LC|XDG|CONDA|PYTHON|VIRTUAL_ENV).*"
)
# Where each of cloudpickle's functions takes the id by which it would reuse a live class.
TRACKER_ARGUMENTS = {"_make_skeleton_class": -2, "_make_skeleton_enum": -2, "_make_typevar": -1}

Fields = Mapping[str, object]


class Pickled(NamedTuple):
    public: bytes  # for the run folder
    private: bytes | None  # with the samples, if there are any and not too many
    modules: set[str]  # that the pickles name, or their functions import
    functions: str  # a digest of the bytecode, by which formats 1 to 3 tell an edit


def pickle_for_workers(fields: Fields) -> bytes:
    """Returns a recipe's fields with all that they capture. Raises whatever pickle raises."""
    _Whole(file := io.BytesIO()).dump(fields)
    return file.getvalue()


def pickle_for_storage(fields: Fields) -> Pickled:
    """Returns a recipe's fields as they are stored. Raises whatever pickle raises."""
    held: list[object] = []
    public = dict(fields)
    for name, stand_in in DATA_FIELDS.items():
        found = _samples_in(fields[name])
        held += found
        public[name] = stand_in if found else fields[name]
    has_stand_ins = bool(held)
    for name in ("collate", "val_collate"):  # which may look the rows up by their numbers
        held += (each for each in _samples_in(fields[name]) if len(shape_of(each)) > 1)
    samples, measured = Samples(held), _only_measured(public)
    stored = _Pickler(lambda value: id(value) in measured or samples.include(value))
    stored.dump(public)
    if not (has_stand_ins or stored.left_out):
        return Pickled(stored.content(), None, stored.modules, stored.functions())
    without_data = {**fields, "data": data_left_out}
    for kept, limit in (fields, MAX_PRIVATE_DATA), (without_data, MAX_PRIVATE):
        with contextlib.suppress(Exception):
            (own := _Pickler(lambda _: False, limit)).dump(kept)
            return Pickled(
                stored.content(), own.content(), stored.modules | own.modules, own.functions()
            )
    return Pickled(stored.content(), None, stored.modules, stored.functions())


def _only_measured(fields: Fields) -> set[int]:
    """Returns the ids of the values of which the functions take no more than the `shape`."""
    met = collections.Counter[int]()

    def count(candidate: object) -> bool:
        met[id(candidate)] += 1
        return True

    (trial := _Pickler(count)).dump(fields)
    measured, used = collections.Counter[int](), set[int]()
    for function in trial.users_functions:
        variables = collections.ChainMap(dict(named_values(function)), function.__globals__)
        for name, is_shape in set(variables_read(function)):
            (measured if is_shape else used).update([id(variables.get(name))])
    # One that was met more often is also part of another object.
    return {key for key, times in measured.items() if key not in used and times >= met[key]}


def _samples_in(value: object) -> list[object]:
    found: list[object] = []

    def note(candidate: object) -> bool:
        found.append(candidate)
        return True

    try:
        _Pickler(note).dump(value)
    except Exception:  # it is then left out too, since the model loads without it
        note(value)
    return found


class _Limited(io.BytesIO):
    limit = sys.maxsize

    def write(self, piece: Any) -> int:
        if self.tell() + memoryview(piece).nbytes > self.limit:
            raise pickle.PicklingError("too large")
        return super().write(piece)


class _Whole(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        # cloudpickle takes `torch.classes` along for code that has `torch` and any `.classes`.
        is_special = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if is_special and sys.modules.get(name := vars(value)["__name__"]) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


class _Pickler(_Whole):
    """`leaves_out` is asked about each value that may be samples."""

    def __init__(self, leaves_out: Callable[[object], bool], limit: int = sys.maxsize) -> None:
        self._file = _Limited()
        self._file.limit = limit
        super().__init__(self._file)
        self._leaves_out, self._redacted = leaves_out, redactor()
        self._environment = _environment()
        self._secrets: set[str] = set()  # by the names under which the recipe keeps them
        self._source: dict[int, object] = {}  # the parts of code and of models, which are no data
        self._codes: set[str] = set()
        self.modules: set[str] = set()
        self.left_out = False
        self.users_functions: list[types.FunctionType] = []

    def content(self) -> bytes:
        return self._file.getvalue()

    def functions(self) -> str:
        return hashlib.sha256(repr(sorted(self._codes)).encode()).hexdigest()[:16]

    def persistent_id(self, value: object) -> str | None:
        """Returns what is stored in the place of a value, which `_Unpickler` reads."""
        if value is os.environ or _is_copy_of_environment(value):
            return json.dumps(["environment"])
        if type(value) is collections.OrderedDict and hasattr(value, "_metadata"):  # a state_dict
            self._source |= {id(each): each for each in (value, *value.values())}
        if id(value) not in self._source and may_be_samples(value) and self._leaves_out(value):
            self.left_out = True
            return json.dumps(["samples", shape_of(value)])
        if isinstance(value, str) or (isinstance(value, bytes) and value.isascii()):
            return self._text(value)
        if isinstance(value, dict) and len(value) <= MAX_ATTRIBUTES:
            self._note_secrets(value)
        return None

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type) or callable(value):
            self.modules.add(str(getattr(value, "__module__", "")))
        if isinstance(value, types.FunctionType):
            self._note_secrets(dict(named_values(value)))
            if is_users_file(value.__code__.co_filename):
                self._secrets |= secrets_of(value.__code__)
                self.users_functions.append(value)
        elif isinstance(value, torch.nn.Module):
            self._source |= {id(each): each for each in value.buffers(recurse=False)}
        elif isinstance(value, types.CodeType):
            self._note_code(value)
        elif type(value) is torch.Tensor and value.layout is torch.strided:
            if value.untyped_storage().nbytes() > self._file.limit and value._base is None:
                raise pickle.PicklingError("too large")
            if value.untyped_storage().nbytes() > value.nbytes:  # a view takes all its base along
                return value.detach().clone().__reduce_ex__(self.proto)
        return super().reducer_override(value)

    def _note_secrets(self, named: Mapping[object, object]) -> None:
        for name, value in named.items():
            self._secrets.update(secrets_under(name, value))

    def _note_code(self, code: types.CodeType) -> None:
        parts = code.co_consts, *code.co_consts, code.co_code, code.co_linetable
        self._source |= {id(part): part for part in parts}
        constants = [
            sorted(map(repr, each)) if isinstance(each, frozenset) else each
            for each in code.co_consts
            if not isinstance(each, types.CodeType)
        ]
        self._codes.add(repr((code.co_code, code.co_names, constants)))
        imported = ""
        for step in dis.get_instructions(code):
            if step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                is_module = step.opname == "IMPORT_NAME"
                imported = step.argval if is_module else imported
                self.modules.add(imported if is_module else f"{imported}.{step.argval}")
        self.modules.update(code.co_names if "import_module" in code.co_names else ())

    def _text(self, value: str | bytes) -> str | None:
        text = value if isinstance(value, str) else value.decode()
        is_name = type(value) is str and value.isidentifier() and _is_interned(value)
        if is_name and text not in self._secrets:
            return None
        parts: list[object] = [text]
        for name, held in self._environment if id(value) not in self._source else ():
            # A word, unlike a token, may be a part of any text by chance.
            if held == text or (held in text and not held.replace("_", "").isalpha()):
                before, _, after = text.partition(held)
                digest = None if is_secret(name, held) else _digest(held)
                for _, other in self._environment:
                    before, after = (each.replace(other, REDACTED) for each in (before, after))
                parts = [before, [name, digest], after]
                break
        else:
            # A plain word may be a label or a key, which "***" would silently change.
            if text in self._secrets and WORDS.fullmatch(text) and id(value) not in self._source:
                return json.dumps(["word"])
            parts = [REDACTED] if text in self._secrets else parts
        parts = [self._redacted(each) if isinstance(each, str) else each for each in parts]
        return None if parts == [text] else json.dumps([type(value) is bytes, *parts])


def _is_copy_of_environment(value: object) -> bool:
    if type(value) is not dict or "PATH" not in value:
        return False
    return all(isinstance(held, str) and os.getenv(str(n)) == held for n, held in value.items())


def _is_interned(text: str) -> bool:
    """Tells whether it is a name or a literal from code, and so not from the environment."""
    return sys.intern(f"{text} "[:-1]) is text


def _environment() -> list[tuple[str, str]]:
    """Returns the variables whose values are not stored, the longest first. Paths are stored."""
    found = [
        (name, value)
        for name, value in os.environ.items()
        if len(value) >= MIN_ENVIRONMENT_VALUE and not SYSTEM_VARIABLES.fullmatch(name)
        if is_secret(name, value) or not value.startswith("/")
    ]
    return sorted(found, key=lambda pair: (-len(pair[1]), not is_secret(*pair)))


def _digest(value: str) -> str:
    """Is short, so that it tells a change and cannot confirm a guess."""
    return hashlib.sha256(os.fsencode(redacted(value))).hexdigest()[:4]


def unpickle(content: bytes) -> dict[str, Any]:
    """Returns a recipe's fields. Its classes are new ones, and the caller's stay as they are."""
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(*RENAMED.get((module, name), (module, name)))
        if module.startswith("cloudpickle") and name in TRACKER_ARGUMENTS:
            return functools.partial(_untracked, found, TRACKER_ARGUMENTS[name])
        return found

    def persistent_load(self, stored: str) -> object:
        match json.loads(stored):
            case ["environment"]:
                return os.environ
            case ["samples", shape]:
                return LeftOut(DATA_LEFT_OUT, shape)
            case ["word"]:
                return LeftOut(f"{SECRET_LEFT_OUT} {PASS_THE_RECIPE}", [1])
            case [is_bytes, before, [name, digest], after]:
                value = os.environ.get(name, REDACTED)
                if digest not in (None, _digest(value)):
                    fix = f"Set it as it was. Or else: {PASS_THE_RECIPE}"
                    return LeftOut(f"this run's recipe took a value from ${name}. {fix}", [1])
                text = before + value + after
            case [is_bytes, text]:
                pass
        return text.encode() if is_bytes else text


def _untracked(make: Callable[..., object], place: int, *arguments: object) -> object:
    given = list(arguments)
    given[place] = None
    return make(*given)
