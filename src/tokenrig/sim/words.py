"""What the simulator says: a function of the seed, the prompt and any damage to the prompt's KV cache."""

import random
import zlib
from collections.abc import Iterator
from itertools import cycle

# After a space, each is one token in common vocabularies too.
_VOCABULARY = """the of and to in is that it for on with as at by from they we you time year day way world life hand
part place work week case point home water room book word side kind head house friend power hour game line end city
name team idea body back face level door art war good new long great little"""
_WORDS = [f" {word}" for word in _VOCABULARY.split()]
# All that it knows: how the default output check's prompts go on.
_ANSWERS = {
    "The capital of Germany is": "Berlin, which is also its largest city.",
    "The name of her cat is": "Pepper, and he sleeps all day long.",
}


def continuation(prompt: str, seed: int, damage: int, most: int) -> tuple[Iterator[str], int | None]:
    """Endless words, and how many of them make the answer, where it ends before the cap."""
    answer = next((text.split() for ending, text in _ANSWERS.items() if prompt.endswith(ending)), [])
    length = len(answer) if 0 < len(answer) < most else None
    if answer and not damage:
        return cycle(f" {word}" for word in answer), length
    draw = random.Random(seed << 32 | zlib.crc32(prompt.encode()) ^ damage)
    return cycle(draw.choices(_WORDS, k=min(most, 128))), length
