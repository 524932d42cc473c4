"""Changes that keep JSON and YAML well formed, which changes to bytes seldom do."""

import json
import random
import re

import yaml

from fuzzing import OPTION_BYTES

_NUMBERS = [
    0,
    1,
    -1,
    2,
    0.5,
    1e-9,
    1e-320,
    2**31,
    2**63,
    2**64,
    10**30,
    10**400,
    1e99,
    1e308,
    float("inf"),
    float("nan"),
]
_TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "²",
    "٣",
    "é",
    "\n",
    "'",
    "[",
    "{",
    "~x",
    "${",
    "nan",
    "1e999",
    "9" * 5000,
    "x" * 300,
]
_OTHERS = [None, True, False, [], {}, [None], [[]], [{}], [""], "http://[", "0001-01-01T00:00:00+23:59", "9999-12-31"]
_ODD = [json.dumps(value) for value in (*_NUMBERS, *_TEXTS, *_OTHERS)]


def mutator(mutate_bytes, words):
    def mutate(content, most, seed):
        chance = random.Random(seed)
        options, payload = bytearray(content[:OPTION_BYTES].ljust(OPTION_BYTES, b"\0")), content[OPTION_BYTES:]
        if chance.random() < 0.1:
            options[chance.randrange(OPTION_BYTES)] = chance.randrange(256)
        elif chance.random() < 0.6 and (changed := _change_document(payload, chance, words)):
            payload = changed
        else:
            payload = mutate_bytes(payload, most - OPTION_BYTES) if most > OPTION_BYTES else b""
        return (bytes(options) + payload)[:most]

    return mutate


def _change_document(payload, chance, words):
    try:
        if lines := list(re.finditer(rb"(?m)^(?:data: )?([\[{].*[\]}])$", payload)):
            start, end = chance.choice(lines).span(1)
            value = json.loads(payload[start:end])
        else:
            start, end, value = 0, len(payload), yaml.load(payload, yaml.CSafeLoader)
            value = json.loads(json.dumps(value, default=str)) if b"*" not in payload else None
        if not isinstance(value, dict | list):
            return None
        _change_value(value, chance, words)
        return payload[:start] + json.dumps(value).encode() + payload[end:]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, yaml.YAMLError):
        return None


def _change_value(root, chance, words):
    holders, places = [root], []
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                holders.append(holder[key])
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    copy, word = json.loads(json.dumps(other[other_key])), chance.choice(words)
    new = (
        json.loads(chance.choice(_ODD)) if chance.random() < 0.6 else chance.choice([copy, word, [copy], {word: copy}])
    )
    step = chance.random()
    if step < 0.1:
        del holder[key]
    elif step < 0.6:
        holder[key] = new
    elif isinstance(holder, list):
        holder.append(new)
    else:
        holder[word if step < 0.95 else chance.choice(_TEXTS)] = new
