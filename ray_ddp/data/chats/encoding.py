"""Turns an example into tokens, and finds those that count in the loss."""

import datetime
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ray_ddp.data.chats.examples import BadRow, Chat, Example, Message, Text, shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would make each day's data another.
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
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
            return self._tokens(self._rendered(example, example.messages, prompts=True))
        tokens = self._tokens(example.prompt, True)
        is_closed = len(tokens) > 1 and tokens[-1] == self.tokenizer.eos_token_id
        return tokens[:-1] if is_closed else tokens

    def end_of_turn(self) -> int | None:
        """Returns the token with which the chat template ends an answer."""
        chat = Chat(
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], [1], {}
        )
        tokens, ((start, stop),) = self._chat(chat)
        after = tokens[start:stop]
        content = next((n for n, each in enumerate(after) if "b" in self._decoded([each])), 0)
        return next((each for each in after[content:] if each in self._special), None)

    def _cut(self, tokens: list[int], spans: Sequence[tuple[int, int]]) -> Encoded:
        counts = np.zeros(min(len(tokens), self.most), bool)
        for start, stop in spans:
            counts[max(start, 1) : stop] = True  # nothing predicts the first token
        return Encoded(np.array(tokens[: self.most], np.uint32), counts, len(tokens) > self.most)

    def _text(self, text: Text) -> list[int]:
        tokens, end = self._tokens(text.prompt + text.completion, True), self.tokenizer.eos_token_id
        if not (text.prompt + text.completion).strip():
            return []
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _chat(self, chat: Chat) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the whole chat's tokens, and the span of each turn that counts."""
        whole = self._rendered(chat, chat.messages)
        tokens, spans = self._tokens(whole), []
        for number in chat.counted:
            for call in cast(list[dict], chat.messages[number].get("tool_calls", ())):
                if call["function"]["name"] not in whole:
                    raise BadRow("the chat template leaves out tool calls. Give a --chat-template.")
            start, stop = self._by_prefixes(chat, number, whole, tokens) or self._by_stand_in(
                chat, number, whole, tokens
            )
            content = str(chat.messages[number]["content"]).strip()
            if content and self._decoded(tokens[start:stop]).rstrip().endswith(content):
                # The template closes no turn, as where the next role's token ends it.
                if stop == len(tokens) and self.tokenizer.eos_token_id not in (None, tokens[-1]):
                    tokens.append(self.tokenizer.eos_token_id)
                stop += not self._special.isdisjoint(tokens[stop : stop + 1])
            spans.append((start, stop))
            if stop >= self.most:
                break
        return tokens, spans

    def _by_prefixes(
        self, chat: Chat, number: int, whole: str, tokens: list[int]
    ) -> tuple[int, int] | None:
        """Returns what the turn adds to the prompt for it, if both stand so in the whole chat."""
        is_last = number + 1 == len(chat.messages)
        try:
            before = self._rendered(chat, chat.messages[:number], prompts=True)
            through = whole if is_last else self._rendered(chat, chat.messages[: number + 1])
        except BadRow:
            return None
        if not (whole.startswith(through) and through.startswith(before)):
            return None
        stop = len(tokens) if is_last else shared_length(self._tokens(through), tokens)
        return shared_length(self._tokens(before), tokens), stop

    def _by_stand_in(
        self, chat: Chat, number: int, whole: str, tokens: list[int]
    ) -> tuple[int, int]:
        """Returns what changes if the turn is replaced, with its end token.

        This serves templates that write a turn in another way once others follow it.
        """
        messages = [*chat.messages[:number], STAND_IN, *chat.messages[number + 1 :]]
        other = self._rendered(chat, messages)
        first = shared_length(whole, other)
        last = len(whole) - shared_length(whole[first:][::-1], other[first:][::-1])
        start, stop = (shared_length(self._tokens(whole[:end]), tokens) for end in (first, last))
        near = range(stop, min(stop + END_WITHIN, len(tokens)))
        stop = next((place + 1 for place in near if tokens[place] in self._special), stop)
        is_blank = stop < len(tokens) and self._decoded(tokens[stop : stop + 1]).isspace()
        return start, stop + is_blank

    def _rendered(self, chat: Chat, messages: list[Message], prompts: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise BadRow(
                "it is a chat, and the model has no chat template. Use an instruction-tuned model, "
                "or give --chat-template a Jinja file or the name of a model that has one."
            )
        fixed = {"tokenize": False, "add_generation_prompt": prompts, "chat_template": None}
        settings: dict = chat.settings | fixed | {"strftime_now": TEMPLATE_DATE.strftime}
        try:
            return cast(str, self.tokenizer.apply_chat_template(messages, **settings))  # type: ignore[arg-type]
        except Exception as error:  # a template may raise any kind
            raise BadRow(f"the model's chat template refuses it: {error}") from None

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        except TypeError:
            raise BadRow("it has half of a character, as in \\ud83d. Remove that.") from None

    def _decoded(self, tokens: list[int]) -> str:
        return cast(str, self.tokenizer.decode(tokens))
