"""Temporary changes to a process that may be the caller's own."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables, and puts back their earlier values afterwards."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        update_environment(before)


def update_environment(variables: Mapping[str, str | None]) -> None:
    """Sets the variables, and removes those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def environment_defaults(variables: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Is `environment` for those of the variables that the user has not set."""
    return environment({name: os.environ.get(name, value) for name, value in variables.items()})
