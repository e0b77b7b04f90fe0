"""Turns examples into tokens, each with one start and one end, and says which tokens are trained."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from experiments._data.records import Chat, Completion, Example, Passage, as_words
from experiments._finetune.chats import ChatTemplate, common_length
from experiments._finetune.hub import read_generation_config, read_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# A tokenizer's results are many times the size of their ids.
CHARACTERS_AT_ONCE, TEXTS_AT_ONCE = 100_000, 1000


class Encoded(NamedTuple):
    example: Example
    ids: np.ndarray
    trained: np.ndarray


class Encoder:
    """The model's tokenizer, with what its settings say about starts and ends.

    Attributes:
        ends: The tokens at which a continuation stops. The first ends every text.
        has_seen_chats: Whether any example so far was one.
    """

    def __init__(self, folder: Path, config: "PreTrainedConfig", today: Callable[[], datetime] = datetime.now) -> None:
        self._today = cache(today)
        self.tokenizer, self.generation = read_tokenizer(folder), read_generation_config(folder, config)
        self._folder, self._config = folder, config.get_text_config()
        self._start, appended = _added_around_a_text(self.tokenizer)
        self.ends, self.has_seen_chats = self._find_ends(appended), False
        if self.ends and self.tokenizer.eos_token is None:
            self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(self.ends[0])

    def _find_ends(self, appended: list[int]) -> list[int]:
        """A configuration's end token is often missing, or a default that has nothing to do with the tokenizer."""
        tokenizer = self.tokenizer
        own = _ids_in(tokenizer.eos_token_id) or appended[-1:] or _ids_in(tokenizer.get_vocab().get("</s>"))
        no_ends = {*self._start, tokenizer.bos_token_id, tokenizer.unk_token_id}

        def stated_in(settings: object) -> list[int]:
            return [each for each in _ids_in(getattr(settings, "eos_token_id", None)) if 0 <= each < len(tokenizer)]

        def plausible_in(settings: object) -> list[int]:
            ids = [each for each in stated_in(settings) if each not in no_ends]
            return [each for each in ids if each in tokenizer.added_tokens_decoder] if own else ids

        found = [*plausible_in(self._config), *own, *plausible_in(self.generation)]
        return list(dict.fromkeys(found or stated_in(self._config)))

    @cached_property
    def _template(self) -> ChatTemplate:
        template = ChatTemplate(self.tokenizer, self._start, self.ends, self._today)
        if template.end_of_turn is not None and template.end_of_turn not in self.ends and self.ends:
            self.ends.append(template.end_of_turn)
        return template

    @cached_property
    def _for_passages(self) -> "PreTrainedTokenizerBase":
        """A Llama's checkpoints are tied to the ids of its `tokenizer.json`, which its class may split otherwise."""
        return read_tokenizer(self._folder, as_saved=True) if self._config.model_type == "llama" else self.tokenizer

    def encode(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        for group in _in_groups(examples):
            passages = [each.text for each in group if isinstance(each, Passage)]
            bodies = iter(_bare(self._for_passages, passages) if passages else ())
            for example in group:
                if isinstance(example, Chat):
                    ids, trained = self._template.encode(example)
                    self.has_seen_chats = True
                elif isinstance(example, Passage):
                    ids = self._ended(self._started(next(bodies)), example.text)
                    trained = np.ones(len(ids), bool)
                else:
                    ids, trained = self._completion(example)
                if not isinstance(example, Passage):
                    trained[:1] = False  # nothing comes before it
                yield Encoded(example, self._checked(ids), trained)

    def encode_prompt(self, text: str, as_question: bool) -> np.ndarray:
        if as_question:
            return self._checked(self._template.encode_question(text))
        return self._checked(self._started(*_bare(self.tokenizer, [text])))

    def _completion(self, record: Completion) -> tuple[list[int], np.ndarray]:
        """A token that has the prompt's last characters and the completion's first is trained."""
        prompt, whole = map(self._started, _bare(self.tokenizer, [record.prompt, record.prompt + record.text]))
        ids = self._ended(whole, record.text)
        first = common_length(prompt, whole) if record.text.strip() else len(ids)
        return ids, np.arange(len(ids)) >= first

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _ended(self, ids: list[int], text: str) -> list[int]:
        if not self.ends or ids[-1:] == self.ends[:1]:
            return ids
        is_written = text.rstrip().endswith(self.tokenizer.convert_ids_to_tokens(self.ends[0])) and self.ends[0] in ids
        return ids if is_written else [*ids, self.ends[0]]

    def _checked(self, ids: list[int]) -> np.ndarray:
        if (largest := max(ids, default=0)) >= self._config.vocab_size:
            raise ValueError(
                f"The tokenizer gives the id {largest}, but the model's vocab_size is {self._config.vocab_size}. Use "
                "the tokenizer that the model was trained with."
            )
        return np.array(ids, np.int32)


def _bare(tokenizer: "PreTrainedTokenizerBase", texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _added_around_a_text(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    before = len(list(takewhile(bool, is_added)))
    if before == len(ids):  # the tokenizer has no "a"
        before -= ids[-1:] == [tokenizer.eos_token_id]
    return ids[:before], [each for each, added in zip(ids[before:], is_added[before:], strict=True) if added]


def _ids_in(setting: int | list[int] | None) -> list[int]:
    return [] if setting is None else [setting] if isinstance(setting, int) else list(setting)


def _in_groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    group: list[Example] = []
    size = 0
    for example in examples:
        group.append(example)
        if (size := size + len(as_words(example))) >= CHARACTERS_AT_ONCE or len(group) == TEXTS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group
