"""Makes a row, in any of the forms of TRL and OpenAI's API, into chats or texts."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ray_ddp.utils.wording import some_of

# Each column, by the names that it may have.
COLUMNS = {
    name: name for name in ("messages", "prompt", "completion", "text", "chosen", "rejected")
}
COLUMNS |= {"conversations": "messages", "preferred_output": "chosen"}
COLUMNS |= {"non_preferred_output": "rejected"}
ROLES = {role: role for role in ("system", "user", "assistant", "tool", "ipython", "function")}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant"}
PROMPT_LIKE = "question", "instruction", "input", "query", "context", "system", "messages"
WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

Message: TypeAlias = dict[str, object]
Fields: TypeAlias = Mapping[str, object]


class BadRow(Exception):
    """A row cannot be used. The text gives the cause and the fix."""


class Text(NamedTuple):
    prompt: str
    completion: str  # which counts in the loss


class Chat(NamedTuple):
    messages: list[Message]
    counted: list[int]  # the messages that count in the loss
    settings: dict[str, object]  # for the chat template, such as `tools`


Example: TypeAlias = Text | Chat


def examples_of(row: object, pairs: bool, as_chat: bool) -> list[Example]:
    """Returns the row's example, or a pair's two. `as_chat` makes messages of plain text."""
    fields = _fields(row)
    if pairs:
        if not {"chosen", "rejected"} <= fields.keys():
            raise _lacking(fields, "`chosen` and `rejected`, and may have a `prompt`")
        return _pair(fields, as_chat)
    if "messages" in fields:
        return [_chat(fields, [], _messages(fields["messages"], "messages"))]
    if "prompt" in fields and "completion" in fields:
        return [_completed(fields, fields["prompt"], fields["completion"], "completion", as_chat)]
    if "chosen" in fields:
        raise BadRow("it is a preference pair. Use --recipe dpo.")
    if half := {"prompt", "completion"} & fields.keys():
        raise _lacking(fields, f"both `prompt` and `completion`, if it has a `{half.pop()}`")
    if "text" in fields:
        return [Text("", _text(fields["text"], "text"))]
    raise _lacking(fields, "`messages`, or `prompt` and `completion`, or `text`")


def prompt_of(row: object, as_chat: bool) -> Example:
    """Returns what a model is to continue. A chat's last answer is left out."""
    fields = _fields({"prompt": row} if isinstance(row, str) else row)
    if (name := next((n for n in ("messages", "prompt", "text") if n in fields), None)) is None:
        raise _lacking(fields, "`prompt`, `messages` or `text`")
    if name != "messages" and not (as_chat or isinstance(fields[name], list)):
        return _plain(fields, _text(fields[name], name), "")
    messages = _as_messages(fields[name], name, "user")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("it has no message to answer. Add one of the user's.")
    return _chat(fields, messages, [])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of what both begin with."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def _fields(row: object) -> Fields:
    if not isinstance(row, dict):
        raise BadRow(f"it is a {type(row).__name__}. Make each row an object with named fields.")
    fields = {
        COLUMNS.get(k.lower(), str(k)): value for k, value in row.items() if value is not None
    }
    if isinstance(given := fields.get("input"), dict) and "messages" in given:  # OpenAI's pairs
        fields |= {"prompt": given["messages"], "tools": given.get("tools")}
    for name in fields.keys() & {*COLUMNS.values()} - {"text"}:
        if isinstance(fields[name], str) and WRITTEN_CHAT.match(fields[name]):
            fields[name] = _parsed(fields[name], name)
    return fields


def _parsed(cell: str, name: str) -> object:
    """Reads a table's cell of JSON, or of Python as pandas writes it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRow(f"its `{name}` cannot be read. Write it as JSON.")


def _lacking(fields: Fields, needed: str) -> BadRow:
    found = f"values in {some_of(fields)}" if fields else "no values"
    return BadRow(f"it has {found}. A row needs {needed}. Fill in or rename the fields.")


def _pair(fields: Fields, as_chat: bool) -> list[Example]:
    chosen, rejected, prompt = fields["chosen"], fields["rejected"], fields.get("prompt")
    if isinstance(chosen, dict) and isinstance(rejected, dict):  # ShareGPT's form
        chosen, rejected, prompt = [chosen], [rejected], fields.get("messages", prompt)
    if isinstance(chosen, list) != isinstance(rejected, list):
        raise BadRow("one of `chosen` and `rejected` is a chat. Make both chats, or both text.")
    if isinstance(chosen, list):
        both = _messages(chosen, "chosen"), _messages(rejected, "rejected")
        shared = min(shared_length(*both), *(len(each) - 1 for each in both))
        # Each holds the whole chat, and a `prompt` beside them repeats its question.
        if shared and (prompt is None or both[0][0]["role"] in ("system", "user")):
            if any(each[shared]["role"] != "assistant" for each in both):
                raise BadRow(
                    "`chosen` and `rejected` differ before an answer. Give them one prompt."
                )
            asked = _fuller(prompt, both[0][:shared])
            return [_chat(fields, asked, each[shared:]) for each in both]
    elif prompt is None:
        if named := some_of(name for name in fields if name.lower() in PROMPT_LIKE):
            raise BadRow(f"its {named} would not be used. Put the whole question into `prompt`.")
        texts = [_text(chosen, "chosen"), _text(rejected, "rejected")]
        if start := texts[0][: shared_length(*texts)].removesuffix(" "):
            return [Text(start, each[len(start) :]) for each in texts]
    if prompt is None:
        raise BadRow("`chosen` and `rejected` do not begin alike. Give the row a `prompt`.")
    answers = {"chosen": chosen, "rejected": rejected}
    return [_completed(fields, prompt, each, name, as_chat) for name, each in answers.items()]


def _fuller(prompt: object, shared: list[Message]) -> list[Message]:
    """Returns the messages that a pair begins with, or its `prompt` if that has earlier ones."""
    given = _messages(prompt, "prompt") if isinstance(prompt, list) else []
    if given[-len(shared) :] == shared:
        return given
    if any(each not in shared for each in given):
        raise BadRow(
            "its `prompt` is not what `chosen` and `rejected` begin with. Keep one of them."
        )
    return shared


def _plain(fields: Fields, prompt: str, completion: str) -> Text:
    if fields.get("system"):
        raise BadRow(
            "its `system` is used only in a chat. Train with --chat, or put it in `prompt`."
        )
    return Text(prompt, completion)


def _completed(fields: Fields, prompt: object, answer: object, name: str, as_chat: bool) -> Example:
    if as_chat or isinstance(prompt, list) or isinstance(answer, list):
        asked = _as_messages(prompt, "prompt", "user")
        return _chat(fields, asked, _as_messages(answer, name, "assistant"))
    return _plain(fields, _text(prompt, "prompt"), _text(answer, name))


def _chat(fields: Fields, prompt: list[Message], rest: list[Message]) -> Chat:
    """Only the assistant's turns in `rest` count, and not those with OpenAI's `weight` of 0."""
    if fields.get("system") and (prompt + rest)[0]["role"] != "system":
        prompt = [{"role": "system", "content": _text(fields["system"], "system")}, *prompt]
    counted = [
        number
        for number, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    tools, settings = (_json(fields.get(n), n) for n in ("tools", "chat_template_kwargs"))
    if not isinstance(settings, dict | None):
        raise BadRow("its `chat_template_kwargs` must be an object.")
    return Chat(prompt + rest, counted, (settings or {}) | ({"tools": tools} if tools else {}))


def _as_messages(value: object, name: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: object, name: str) -> list[Message]:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise BadRow(f'its `{name}` must be a list such as [{{"role": "user", "content": "Hi"}}].')
    return list(map(_message, value))


def _message(given: Fields) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", None)
    if str(role).lower() not in ROLES:
        raise BadRow(f"a message has the role {role!r:.40}. Use system, user, assistant or tool.")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"a message has the weight {message['weight']!r:.40}. Use 0 or 1.")
    content = message.get("content", content)
    if call := message.pop("function_call", None):  # as OpenAI's API used to have it
        message["tool_calls"] = [{"type": "function", "function": call}]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"], content = _calls(_json(calls, "tool_calls")), content or ""
    if isinstance(content, list):
        parts = [each.get("text") if isinstance(each, dict) else each for each in content]
        if not all(isinstance(each, str) for each in parts):
            raise BadRow("a message has a part that is not text. Leave out images and sound.")
        content = "".join(map(str, parts))
    if content is None:
        raise BadRow("a message has no `content`. Give it one.")
    return message | {"role": ROLES[str(role).lower()], "content": _text(content, "content")}


def _calls(calls: object) -> Sequence[Message]:
    """Chat templates take a call's arguments as an object, and OpenAI's API has them as text."""
    if not isinstance(calls, list) or not all(isinstance(each, dict) for each in calls):
        raise BadRow("a message's `tool_calls` must be a list of objects.")
    made = []
    for call in calls:
        function = call.get("function", call)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow("a tool call has no function's `name`. Give it one.")
        arguments = _json(function.get("arguments"), "arguments") or {}
        made.append({"type": "function"} | call | {"function": function | {"arguments": arguments}})
    return made


def _json(value: object, name: str) -> object:
    return _parsed(value, name) if isinstance(value, str) and value else value or None


def _text(value: object, name: str) -> str:
    if type(value) is int:  # as a table's library makes of "42"
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"its `{name}` is a {type(value).__name__}. Make it text.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow(f"its `{name}` has half of a character, as in \\ud83d. Remove it.") from None
    return value
