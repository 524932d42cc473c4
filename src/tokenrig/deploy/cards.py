"""The GPUs that this machine's driver lists, and whether those given to workers are fit to measure."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenrig.deploy.layout import Process
from tokenrig.errors import TokenrigError

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.used,name", "--format=csv,noheader,nounits")
_ROW = re.compile(r"^(\d+), (\S+), (?:(\d+)|[^,]*), (?:(\d+)|[^,]*), (.+)$", re.MULTILINE)
_MOST_IDLE_MIB = 100  # less than any CUDA context takes


@dataclass(frozen=True)
class Card:
    index: str
    uuid: str
    name: str
    memory_mib: int | None  # a GPU that shares the host's memory gives neither figure
    used_mib: int | None


def listed_cards() -> tuple[Card, ...]:
    """Empty where there is no driver to ask."""
    try:
        text = subprocess.run(_QUERY, capture_output=True, text=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(
        Card(index, uuid, name, int(memory) if memory else None, int(used) if used else None)
        for index, uuid, memory, used, name in _ROW.findall(text)
    )


def card_for(gpu: str, cards: Sequence[Card]) -> Card | None:
    """As CUDA reads it: an index, or enough of a UUID to tell which."""
    if gpu.isdecimal():
        found = [card for card in cards if card.index == (gpu.lstrip("0") or "0")]
    else:
        found = [card for card in cards if gpu.startswith("GPU-") and card.uuid.lower().startswith(gpu.lower())]
    return found[0] if len(found) == 1 else None


def cards_given(
    workers: Sequence[Process], cards: Sequence[Card], inherited: Mapping[str, str]
) -> tuple[list[Card], list[str]]:
    """The cards that these local workers are known to get, and notes on them."""
    given: dict[Card, None] = {}
    notes: list[str] = []
    for worker in workers:
        # CUDA counts from the fastest card, and nvidia-smi along the bus.
        same_order = (
            len({card.name for card in cards}) == 1
            or {**inherited, **worker.env}.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        )
        for gpu in worker.gpus:
            if not cards or gpu.startswith("MIG-"):
                continue
            if not (card := card_for(gpu, cards)):
                # CUDA would hide it without a word, and many servers then run on the CPU.
                raise TokenrigError(
                    f"deployment: {worker.name} is given GPU {gpu}, but nvidia-smi lists only "
                    f"{', '.join(card.index for card in cards)}; correct devices or CUDA_VISIBLE_DEVICES"
                )
            if same_order or not gpu.isdecimal():
                given[card] = None
            elif not notes:
                notes.append(
                    "This machine's GPUs differ, so an index may mean another card to CUDA than to nvidia-smi; "
                    "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs in devices."
                )
    notes += [
        f"GPU {card.index} ({card.name}) is in use: something else holds {card.used_mib:,} MiB of it, "
        "and may slow the workers; stop it, or choose other devices."
        for card in given
        if (card.used_mib or 0) > _MOST_IDLE_MIB
    ]
    return list(given), notes
