"""Prompts of a set length that no cache has seen, made without a tokenizer."""

import os
from dataclasses import dataclass

# Words so common that tokenizers give each one token.
_TEXT = """
the of and to in is was for on that with as it by at from this be are or an have not they which one
you all were we when there can been has more if will would about up out so what time them some
into only other new could these two may first then do any like my now over such our man me even
most made after also did many before must back through years where much your way well down should
because each just those people how too little state good very make world still own see men work
long get here between both life being under never day same another know while last might us great
old year off come since against go came right used take three
"""
_WORD_FOR_BYTE = (_TEXT.split() * 2)[:256]
_ENDING = ". Write a very long story."  # for servers that stop early in spite of ignore_eos
MIN_WORDS = 8  # 56 random bits


def prompt(words: int) -> str:
    """Random words. They are unseeded, so that a second run doesn't hit the prefix cache."""
    return " ".join(map(_WORD_FOR_BYTE.__getitem__, os.urandom(words))) + _ENDING


@dataclass(frozen=True)
class PromptSizer:
    """How a server counts a prompt: fixed tokens for its chat template, plus some for each word."""

    fixed_tokens: float = len(_ENDING.split()) + 1
    tokens_per_word: float = 1.0

    @classmethod
    def from_probes(
        cls, *, short_words: int, short_tokens: int, long_words: int, long_tokens: int
    ) -> "PromptSizer":
        """The line through the server's counts of two prompts, unless its slope is implausible."""
        tokens_per_word = (long_tokens - short_tokens) / (long_words - short_words)
        if not 0.5 <= tokens_per_word <= 10:
            return cls()
        return cls(short_tokens - tokens_per_word * short_words, tokens_per_word)

    def words(self, tokens: int) -> int:
        """The words that come nearest to this many tokens."""
        return max(MIN_WORDS, round((tokens - max(self.fixed_tokens, 0)) / self.tokens_per_word))
