"""The one filter that keeps secrets out of what is stored, printed or sent.

A value is a secret by the name under which it comes (an option, an environment variable, a
variable of the recipe), or by its form (a credential in a URL, a well-known kind of token).
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

REDACTED = "***"
MIN_LENGTH = 6  # a shorter secret is hidden under its name, and not searched for in other text
MAX_SECRETS = 8  # in one list
MIN_TOKEN = 10  # characters, where the name leaves a doubt

SECRET_WORDS = frozenset(
    [
        "apikey",
        "auth",
        "authorization",
        "bearer",
        "cookie",
        "credential",
        "credentials",
        "creds",
        "jwt",
        "passphrase",
        "passwd",
        "password",
        "secret",
        "secrets",
        "webhook",
    ]
)
AMBIGUOUS_WORDS = frozenset(["key", "pass", "pat", "pw", "pwd", "sas"])  # also label_key, low_pass
KINDS_OF_KEY = frozenset(
    [
        "access",
        "account",
        "admin",
        "api",
        "app",
        "auth",
        "client",
        "database",
        "db",
        "encryption",
        "github",
        "hf",
        "hub",
        "huggingface",
        "license",
        "master",
        "private",
        "proxy",
        "secret",
        "service",
        "signing",
        "smtp",
        "ssh",
        "subscription",
        "user",
        "wandb",
    ]
)
VOCABULARY_WORDS = frozenset(
    [
        "blank",
        "bos",
        "class",
        "cls",
        "end",
        "eod",
        "eos",
        "eot",
        "first",
        "image",
        "is",
        "last",
        "learnable",
        "mask",
        "max",
        "next",
        "pad",
        "padding",
        "per",
        "placeholder",
        "response",
        "sep",
        "separator",
        "special",
        "start",
        "stop",
        "unk",
        "unknown",
        "use",
        "user",
    ]
)
# A pattern's group is the secret. Braces and % leave templates such as f"//{user}:{key}@" alone.
SECRET_FORMS = re.compile(
    r"(?<=://)[^\s/:@]*:(?![{$]|%[s(])([^\s/]+)(?=@)"
    r"|(?<=://)[^\s/:@[]*:(?![{$]|%[s(]|\d*/)([^\s@]+)(?=@)"  # with a slash, after no port
    r"|(?<=://)([\w.~-]{16,})(?=@)"
    r"|(?<=\bBearer )(?=[^\s'\"]*\d)([\w+/=.~-]{8,})"
    r"|(?i:[?&](?:x-amz-date|x-goog-date|expires)=)(\d\w*)"  # which is renewed with a signature
    r"|(?i:[?&;](?:[\w.-]*(?:token|secret|password|signature|credential|(?:api|access|account)"
    r"[_-]?key)|pwd|sig|key|auth)=)(?![{$]|%[s(])([^\s&;#'\"]+)"
    r"|\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|(?<=\w )password=(?![{$]|%[s(])([^\s'\"]+)"  # as in libpq's "host=db password=..."
)
WORDS = re.compile(r"[\W_]*(?:[^\W\d_]{1,12}(?:[_ :]+|$)){1,3}")  # as "eng_Latn", and no token
OPAQUE = re.compile(r"(?=.*\d)[\w+=.~-][\w+/=.~-]{15,}")
# The settings that hold free text. The others are numbers or fixed words.
TEXT_SETTINGS = ("data", "init_from", "fork_from", "address", "storage_path")

_given: set[str] = set()  # the secrets of this process that are not in its environment


def is_secret(name: str, value: object) -> bool:
    """Tells whether a value of that name is a secret, as for `hf_token` and not for `pad_token`."""
    return isinstance(value, str) and bool(value) and _is_secret(name, value)


def secrets_under(name: object, value: object) -> list[str]:
    """Returns the secrets in a variable: a text, bytes, or several, as in `auth=(me, word)`."""
    is_few = type(value) in (tuple, list) and len(value) <= MAX_SECRETS  # type: ignore[arg-type]
    items: Iterable[object] = value if is_few else [value]  # type: ignore[assignment]
    texts = (each.decode() if type(each) is bytes and each.isascii() else each for each in items)
    return [str(text) for text in texts if isinstance(name, str) and is_secret(name, text)]


def _is_secret(name: str, value: str) -> bool:
    *before, last = _words(name)
    if last in ("file", "path", "dir", "credentials") and value.startswith(("/", "~/", "./")):
        return False
    if last in SECRET_WORDS or {"secret", "password"}.intersection(before):
        return True
    if last in ("keys", "tokens"):
        return before[-1:] in (["api"], ["access"])
    is_random = len(value) >= MIN_TOKEN and not WORDS.fullmatch(value) and value[0] != "/"
    if last == "token":  # which in a language model's recipe is as often one of its vocabulary
        is_special = VOCABULARY_WORDS.intersection(before[-1:]) or value.startswith(("<", "["))
        return not is_special and (is_random or not KINDS_OF_KEY.isdisjoint(before))
    if last in ("pass", "pw", "pwd") and not before:
        return is_random
    return last in AMBIGUOUS_WORDS and bool(
        KINDS_OF_KEY.intersection(before) or OPAQUE.fullmatch(value)
    )


@functools.lru_cache(4096)
def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def add_secrets(named: Mapping[str, object]) -> None:
    """Has `redacted` hide the secrets among these values wherever they turn up."""
    for name, value in named.items():
        if isinstance(value, str) and value != REDACTED:
            _given.update(secrets_in(name, value))


def add_secret(value: str) -> None:
    """Has `redacted` hide this text wherever it turns up."""
    _given.add(value)


def secrets_in(name: str, value: str) -> list[str]:
    """Returns the value if it is a secret, and else the credentials that it contains."""
    if is_secret(name, value):
        return [value]
    return [found[found.lastindex or 0] for found in SECRET_FORMS.finditer(value)]


def redacted(text: str) -> str:
    """Returns the text with REDACTED in the place of each secret."""
    return redactor()(text)


def redactor() -> Callable[[str], str]:
    """Returns `redacted` for many texts. It looks at the environment only now."""
    known = _pattern(frozenset(_given), tuple(os.environ.items()))
    return (lambda text: redacted_forms(known.sub(REDACTED, text))) if known else redacted_forms


def redacted_forms(text: str) -> str:
    """Is `redacted` for only those secrets that are known by their form."""

    def hide(found: re.Match[str]) -> str:
        return found[0][: found.start(found.lastindex or 0) - found.start()] + REDACTED

    return SECRET_FORMS.sub(hide, text)


def redacted_values(named: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options, or other named values, without their secrets."""
    return {name: _redacted_value(name, value) for name, value in named.items()}


def _redacted_value(name: str, value: object) -> object:
    if is_secret(name, value):
        return REDACTED
    return redacted(value) if isinstance(value, str) else value


def redacted_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` of config.json without their secrets."""
    texts = redacted_values({name: settings[name] for name in TEXT_SETTINGS if name in settings})
    return {**settings, **texts, "options": redacted_values(settings["options"])}


def redacted_command(words: Iterable[str]) -> list[str]:
    """Returns a command line without its secrets."""
    shown: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if name == "--option" and "=" in value:
            word = f"{name}={redacted_command(['--option', value])[1]}"
        elif (word.startswith("--") or shown[-1:] == ["--option"]) and equals:
            word = f"{name}={_redacted_value(name, value)}"
        elif shown and re.fullmatch(r"--[\w-]+", shown[-1]) and not word.startswith("--"):
            word = str(_redacted_value(shown[-1], word))
        shown.append(word)
    return shown


@functools.lru_cache(8)
def _pattern(
    given: frozenset[str], environment: tuple[tuple[str, str], ...]
) -> re.Pattern[str] | None:
    found = given.union(*(secrets_in(name, value) for name, value in environment))
    longest_first = sorted((each for each in found if len(each) >= MIN_LENGTH), key=len)[::-1]
    # A password such as "postgres" must not take the front off "postgresql".
    parts = [rf"(?<![^\W\d_]){each}(?![^\W\d_])" if each.isalpha() else re.escape(each)
             for each in longest_first]  # fmt: skip
    return re.compile("|".join(parts)) if parts else None
