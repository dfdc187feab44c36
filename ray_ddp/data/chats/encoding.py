"""Turns an example into tokens, and finds those that count in the loss."""

import datetime
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ray_ddp.data.chats.examples import BadRow, Chat, Example, Message, Text, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would make each day's data another.
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
TODAY = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
STAND_IN: Message = {"role": "assistant", "content": "\ue000"}  # of private use, so in no text
END_WITHIN = 4  # tokens after a turn's content, among which its end token is looked for


class Encoded(NamedTuple):
    tokens: np.ndarray
    counts: np.ndarray  # for each token
    was_cut: bool


class Encoder:
    """Cuts an example off after `most` tokens."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", most: int) -> None:
        self.tokenizer, self.most = tokenizer, most
        added = tokenizer.added_tokens_decoder.items()
        self._special = {*tokenizer.all_special_ids, *(n for n, each in added if each.special)}

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Takes one example, or those of a pair."""
        if isinstance(examples[0], Chat):
            return [self._cut(*self._chat(cast(Chat, each))) for each in examples]
        texts = cast(Sequence[Text], examples)
        prompt, rows = self.prompt(texts[0]), [self._text(each) for each in texts]
        # A token that joins the prompt's end to the completion counts.
        start = min(shared_length(prompt, tokens) for tokens in rows) if texts[0].prompt else 0
        return [self._cut(tokens, [(start, len(tokens))]) for tokens in rows]

    def prompt(self, example: Example) -> list[int]:
        """Returns the tokens after which the model is to answer."""
        if isinstance(example, Chat):
            return self._templated(example, example.messages, add_generation_prompt=True)
        return self._split_prompt(example.prompt)[0]

    def opening(self, example: Example) -> str:
        """Returns the end of the prompt that the model writes again, before its answer."""
        if isinstance(example, Chat):
            return ""
        return self._decoded(self._split_prompt(example.prompt)[1])

    def _split_prompt(self, prompt: str) -> tuple[list[int], list[int]]:
        """Parts the tokens before any closing white space that would join the next word."""
        tokens = self._tokens(prompt)
        if len(tokens) > 1 and tokens[-1] == self.tokenizer.eos_token_id:
            tokens.pop()
        followed = self._tokens(f"{prompt}a") if prompt[-1:].isspace() else tokens
        kept = shared_length(tokens, followed)
        return tokens[:kept], tokens[kept:]

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The token with which the chat template ends an answer, if it writes one.

        Raises BadRow if the template leaves answers out, or ends them in a way that stops nothing.
        """
        chat = Chat([{"role": "user", "content": "Hi"}, STAND_IN], [1], {})
        try:
            text = self._written(chat, chat.messages)
        except BadRow:  # it may need a system message
            return None
        _, answer, closing = text.rpartition(str(STAND_IN["content"]))
        if not answer:
            raise BadRow("the chat template leaves out its answer. Give a --chat-template.")
        tokens = self.tokenizer.encode(closing.strip(), add_special_tokens=False)
        added = self._special | self.tokenizer.added_tokens_decoder.keys()
        if ends := [each for each in tokens if each in added] or (
            tokens if len(tokens) == 1 else []
        ):
            return ends[0]
        if tokens:
            raise BadRow(
                f"the chat template ends an answer with {closing.strip()!r:.40}, which is no token "
                "of the model, so it would never stop. Give a --chat-template that ends each "
                "answer with {{ eos_token }}."
            )
        return None

    def _cut(self, tokens: list[int], spans: Sequence[tuple[int, int]]) -> Encoded:
        counts = np.zeros(min(len(tokens), self.most), bool)
        for start, stop in spans:
            counts[max(start, 1) : stop] = True  # nothing predicts the first token
        return Encoded(np.array(tokens[: self.most], np.uint32), counts, len(tokens) > self.most)

    def _text(self, text: Text) -> list[int]:
        tokens, end = self._tokens(text.prompt + text.completion), self.tokenizer.eos_token_id
        if not (text.prompt + text.completion).strip():
            return []
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _chat(self, chat: Chat) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the whole chat's tokens, and the span of each turn that counts."""
        tokens, spans = self._templated(chat, chat.messages), []
        self._require_tools_written(chat)
        for number in chat.counted:
            span = self._by_prefixes(chat, number, tokens)
            start, stop = span or self._by_stand_in(chat, number, tokens)
            if not self._is_closed(tokens[start:stop]):
                # What follows ends it, such as the next role's token.
                if stop == len(tokens) and self.tokenizer.eos_token_id is not None:
                    tokens.append(self.tokenizer.eos_token_id)
                stop += not self._special.isdisjoint(tokens[stop : stop + 1])
            spans.append((start, stop))
            if stop >= self.most:
                break
        return tokens, spans

    def _is_closed(self, turn: list[int]) -> bool:
        last = next((each for each in reversed(turn) if not self._decoded([each]).isspace()), None)
        return self.end_of_turn in turn or last in self._special

    def _require_tools_written(self, chat: Chat) -> None:
        bare = [{k: v for k, v in each.items() if k != "tool_calls"} for each in chat.messages]
        without = {"tool calls": (chat, bare)} if bare != chat.messages else {}
        if "tools" in chat.settings:
            without["tools"] = (
                chat._replace(settings=chat.settings | {"tools": None}),
                chat.messages,
            )
        for what, other in without.items():
            try:
                is_lost = self._written(*other) == self._written(chat, chat.messages)
            except BadRow:  # so the template reads them
                continue
            if is_lost:
                raise BadRow(f"the chat template leaves out its {what}. Give a --chat-template.")

    def _written(self, chat: Chat, messages: list[Message]) -> str:
        return cast(str, self._templated(chat, messages, tokenize=False))

    def _by_prefixes(self, chat: Chat, number: int, tokens: list[int]) -> tuple[int, int] | None:
        """Returns what the turn adds to the prompt for it, if both stand so in the whole chat."""
        is_last = number + 1 == len(chat.messages)
        try:
            before = self._templated(chat, chat.messages[:number], add_generation_prompt=True)
            through = tokens if is_last else self._templated(chat, chat.messages[: number + 1])
        except BadRow:
            return None
        start, stop = shared_length(before, tokens), shared_length(through, tokens)
        # A last token may have joined with what follows it.
        return (start, stop) if start + 1 >= len(before) and stop + 1 >= len(through) else None

    def _by_stand_in(self, chat: Chat, number: int, tokens: list[int]) -> tuple[int, int]:
        """Returns what changes if the turn is replaced, with its end token.

        This serves templates that write a turn in another way once others follow it.
        """
        messages = [*chat.messages[:number], STAND_IN, *chat.messages[number + 1 :]]
        start = shared_length(tokens, other := self._templated(chat, messages))
        stop = len(tokens) - shared_length(tokens[start:][::-1], other[start:][::-1])
        near = range(max(start, stop - 1), min(stop + END_WITHIN, len(tokens)))
        stop = next((place + 1 for place in near if tokens[place] in self._special), stop)
        return start, stop + self._decoded(tokens[stop : stop + 1]).isspace()

    def _templated(self, chat: Chat, messages: list[Message], **how: bool) -> list[int]:
        if not self.tokenizer.chat_template:
            raise BadRow(
                "it is a chat, and the model has no chat template. Use an instruction-tuned model, "
                "or give --chat-template a Jinja file or the name of a model that has one."
            )
        settings: dict = chat.settings | {"tokenize": True, "return_dict": False} | how
        try:
            template = _dated(self.tokenizer.get_chat_template(tools=settings.get("tools")))
            settings |= {"chat_template": template, "tokenizer_kwargs": {"verbose": False}}
            return cast(list[int], self.tokenizer.apply_chat_template(messages, **settings))  # type: ignore[arg-type]
        except Exception as error:  # a template may raise any kind
            raise BadRow(f"the model's chat template refuses it: {error}") from None

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False)

    def _decoded(self, tokens: list[int]) -> str:
        return cast(str, self.tokenizer.decode(tokens))


@functools.lru_cache(8)
def _dated(template: str) -> str:
    return TODAY.sub(lambda found: TEMPLATE_DATE.strftime(found[1]), template)
