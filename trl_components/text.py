"""Text as arrays: instructions as token ids, and other text as bytes."""

import functools
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trl_components.errors import InputError

PADDING, UNKNOWN = 0, 1
UTF8, MAX_BYTES = ".utf8", 64
"""The suffix of an entry that holds text letter for letter, and its length."""


def text_as_bytes(text: str) -> np.ndarray | None:
    """[MAX_BYTES], padded with zeros. None if it does not fit."""
    encoded = text.encode().ljust(MAX_BYTES, b"\0")
    return np.frombuffer(encoded, np.uint8).copy() if len(encoded) == MAX_BYTES else None


def bytes_as_text(encoded: np.ndarray) -> str:
    return encoded.tobytes().rstrip(b"\0").decode()


@functools.lru_cache(10_000)
def _words_of(text: str) -> tuple[str, ...]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    joined = folded.replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    return tuple("".join(" " if unicodedata.category(c)[0] == "P" else c for c in joined).split())


class Vocabulary:
    """Maps text to token ids, and learns its words from the instructions that it meets.

    Letter case and punctuation are ignored. Id 0 pads, and id 1 stands for any unseen word.

    Args:
        max_length: the most words in one instruction. A longer one is an error.
        max_words: the most distinct words, which sets the size of embeddings.
    """

    def __init__(self, *, max_length: int = 32, max_words: int = 256) -> None:
        self.max_length, self.max_words = max_length, max_words
        self.agree: Callable[[set[str]], set[str]] | None = None
        """Set in data-parallel training, to merge the new words of all processes."""
        self._ids: dict[str, int] = {}

    @property
    def size(self) -> int:
        """One more than the largest id that can occur."""
        return self.max_words + 2

    def add(self, texts: Iterable[str]) -> None:
        words = {word for text in set(texts) for word in self._split(text)} - self._ids.keys()
        if self.agree is not None:
            words = self.agree(words)
        if len(self._ids) + len(words) > self.max_words:
            raise InputError(
                f"The instructions use more than {self.max_words} distinct words. Raise max_words."
            )
        for word in sorted(words):
            self._ids[word] = len(self._ids) + 2

    def encode(self, text: str) -> np.ndarray:
        """The ids [max_length] of `text`, padded at the end. It adds no word."""
        ids = [self._ids.get(word, UNKNOWN) for word in self._split(text)]
        return np.array(ids + [PADDING] * (self.max_length - len(ids)), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        words = dict(enumerate(self._ids, start=2))
        return " ".join(words.get(int(id_), "?") for id_ in ids if id_ != PADDING)

    def _split(self, text: str) -> tuple[str, ...]:
        if not isinstance(text, str):
            raise InputError(f"An instruction must be a string here, not {text!r}.")
        words = _words_of(text)
        if len(words) > self.max_length:
            raise InputError(
                f"The instruction {text[:200]!r} has {len(words)} words, and the limit is "
                f"{self.max_length}. Raise max_length."
            )
        return words

    def scratch(self) -> "Vocabulary":
        """An empty one that takes any instruction, for steps that are no part of training."""
        return Vocabulary(max_length=1_000, max_words=1_000_000)

    def go_on_from(self, state: dict[str, Any]) -> None:
        """Give another run's words their ids. Words that data added after them stay."""
        if "model" in state:
            name = state["model"]["name"]
            raise InputError(f"The run to start from read instructions with text.model={name}.")
        ours = list(self._ids)
        is_extended = ours[: len(state["words"])] == state["words"]
        self.load_state_dict({**state, "words": ours} if is_extended else state)

    def state_dict(self) -> dict[str, Any]:
        limits = {"max_length": self.max_length, "max_words": self.max_words}
        return {**limits, "words": list(self._ids)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.max_length, self.max_words = state["max_length"], state["max_words"]
        self._ids = {word: id_ for id_, word in enumerate(state["words"], start=2)}
