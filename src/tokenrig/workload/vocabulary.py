"""Picking the words that a tokenizer always reads as one token."""

import re
from typing import NamedTuple

from tokenrig.workload.tokenizer import Tokenizer

ENOUGH_WORDS = 2048
MOST_IDS_TRIED = 40_000
PLAIN_WORD = re.compile(r"[a-z]{3,12}")


class Vocabulary(NamedTuple):
    """Words, each with its id at the start of a text and its id after a space."""

    words: tuple[str, ...]
    first_ids: tuple[int, ...] = ()
    later_ids: tuple[int, ...] = ()


def pick_words(tokenizer: Tokenizer) -> Vocabulary:
    """Return plain words that are one token in both places. Low ids come first: they are the commoner words."""
    tried: set[str] = set()
    picked: list[tuple[str, int, int]] = []
    for token in range(min(tokenizer.size, MOST_IDS_TRIED)):
        try:
            word = tokenizer.decode([token]).strip()
        except (KeyError, ValueError):  # Some models' own tokenizers have gaps in their ids.
            continue
        if word in tried or not PLAIN_WORD.fullmatch(word):
            continue
        tried.add(word)
        ids = tokenizer.encode(f"{word} {word}")
        if len(ids) == 2 and tokenizer.encode(word) == ids[:1]:
            picked.append((word, ids[0], ids[1]))
            if len(picked) == ENOUGH_WORDS:
                break
    return Vocabulary(*zip(*picked, strict=True)) if picked else Vocabulary(())
