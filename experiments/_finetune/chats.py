"""A chat in a model's template, and which of its tokens are the assistant's.

Few templates mark the assistant's turns. So a turn is found by writing the chat again with a placeholder for it: what
differs is that turn. This holds also for a template that writes a turn differently once others follow it.
"""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from experiments._data.records import Chat, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]  # of characters

_PLACEHOLDER = "\ue000\ue001"  # for private use, so that no answer begins or ends like it
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatTemplate:
    """A tokenizer that has no template is given a plain one.

    Attributes:
        end_of_turn: The token with which the template ends an answer, if it has one.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", start: list[int], ends: list[int], today: Callable[[], datetime]
    ) -> None:
        if not tokenizer.is_fast:
            raise ValueError("Chats need a tokenizer that says where each token lies. Give the model a tokenizer.json.")
        if not tokenizer.chat_template:
            print('The model has no chat template, so it gets a plain one, with "User:" and "Assistant:".')
            tokenizer.chat_template = "{{ %r }}" % tokenizer.decode(start) + _PLAIN_TEMPLATE  # noqa: UP031
        self._tokenizer, self._end_of_text = tokenizer, ends[:1]
        self._today, self._has_left_out = today, False
        self._closing, self.end_of_turn = self._find_closing(ends)

    def _find_closing(self, ends: list[int]) -> tuple[str, int | None]:
        """The text that follows an answer, up to and with its end token, and that token."""
        question: Message = {"role": "user", "content": "Hello"}
        at_the_end, before_more = (
            self._written(Chat("--model", [question, _placeholder(), *more], [])).partition(_PLACEHOLDER)[2]
            for more in ([], [question])
        )
        ids, offsets = self._tokens(at_the_end)
        special = [i for i, token in enumerate(ids) if token in self._tokenizer.added_tokens_decoder or token in ends]
        if not special:
            return at_the_end, None
        # Some templates put one more token after the whole chat.
        in_every_turn = [i for i in special if offsets[i, 1] <= common_length(at_the_end, before_more)] or special
        last = next((i for i in in_every_turn if ids[i] in ends), in_every_turn[0])
        return at_the_end[: offsets[last, 1]], ids[last]

    def encode(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        """The ids, and whether each is trained."""
        if not chat.messages:
            return [], np.zeros(0, bool)
        text = self._written(chat)
        self._check_that_it_is_whole(chat, text)
        ids, offsets = self._tokens(text)
        turns = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
        marks = re.search(r"\{%-?\s*generation\s*-?%\}", self._source(chat))
        spans, unmarked = [], chat.trained
        if marks and chat.trained == turns:  # an empty turn leaves no mark, but it too has an end
            spans = self._marked_spans(chat, offsets)
            unmarked = [place for place in turns if not chat.messages[place]["content"]]
        spans += [span for place in unmarked if (span := self._span_of(chat, place, text))]
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            if not text[start:end].rstrip().endswith(self._closing.strip()) or self.end_of_turn is None:
                end += common_length(text[end : end + len(self._closing)], self._closing)
            trained |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        if self.end_of_turn is None and len(chat.messages) - 1 in chat.trained:  # or the model would never stop
            return ids + self._end_of_text, np.append(trained, np.ones(len(self._end_of_text), bool))
        return ids, trained

    def encode_question(self, text: str) -> list[int]:
        return self._tokens(self._written(Chat("--prompt", [{"role": "user", "content": text}], []), asks=True))[0]

    def _check_that_it_is_whole(self, chat: Chat, text: str) -> None:
        if any("tool_calls" in message for message in chat.messages):
            without = [message | {"tool_calls": None} for message in chat.messages]
            if self._written(chat._replace(messages=without)) == text:
                raise ValueError(
                    f"{chat.where}: the model's chat template does not write tool calls, so they would train as empty "
                    "answers. Put each call in its message's content, or use a model that calls tools."
                )
        for message in chat.messages:
            if not self._has_left_out and message["role"] != "tool" and str(message["content"]).strip() not in text:
                self._has_left_out = True
                print(
                    f"{chat.where}: the template changes or leaves out a message of the role {message['role']}, and "
                    "may do so again. --preview shows what is trained."
                )

    def _marked_spans(self, chat: Chat, offsets: np.ndarray) -> list[Span]:
        encoded = self._tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False},
            chat_template=self._source(chat),
        )
        edges = np.flatnonzero(np.diff(encoded["assistant_masks"], prepend=0, append=0)).reshape(-1, 2)
        return [(offsets[first, 0], offsets[after - 1, 1]) for first, after in edges]

    def _span_of(self, chat: Chat, place: int, text: str) -> Span | None:
        earlier, later = chat.messages[:place], chat.messages[place + 1 :]
        other = self._written(chat._replace(messages=[*earlier, _placeholder(), *later]))
        before, found, after = other.partition(_PLACEHOLDER)
        if not found:
            return None
        start = common_length(text, before)
        end = len(text) - common_length(text[start:][::-1], after[::-1])
        if earlier and earlier[-1]["role"] != "system":
            # The model has to write all that follows the prompt, such as the tag that opens its reasoning.
            prompt = self._written(chat._replace(messages=earlier), asks=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, end

    def _source(self, chat: Chat) -> str:
        """With any date written out, since `transformers` would read the clock."""
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(self._today().strftime(call[2])), source)

    def _written(self, chat: Chat, asks: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=asks,
                tokenize=False,
                chat_template=self._source(chat),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"{chat.where}: the model's chat template refuses the chat: {error}. Mend one of them."
            ) from error

    def _tokens(self, text: str) -> tuple[list[int], np.ndarray]:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], np.array(encoded["offset_mapping"], int).reshape(-1, 2)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their beginnings."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _placeholder() -> Message:
    return {"role": "assistant", "content": _PLACEHOLDER}
