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
    """Random words, from the system's entropy: with a seed, a second run would hit the cache."""
    return " ".join(map(_WORD_FOR_BYTE.__getitem__, os.urandom(words))) + _ENDING


@dataclass(frozen=True)
class Ruler:
    """How a server counts a prompt: a fixed part (its chat template), then so much a word."""

    fixed_tokens: float = len(_ENDING.split()) + 1
    tokens_per_word: float = 1.0

    @classmethod
    def through(cls, short: tuple[int, int], long: tuple[int, int]) -> "Ruler":
        """From two prompts, each as its words and its tokens."""
        slope = (long[1] - short[1]) / (long[0] - short[0])
        return cls(short[1] - slope * short[0], slope) if 0.5 <= slope <= 10 else cls()

    def words(self, tokens: int) -> int:
        """The words that come nearest to this many tokens."""
        return max(MIN_WORDS, round((tokens - max(self.fixed_tokens, 0)) / self.tokens_per_word))
