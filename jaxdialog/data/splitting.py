"""Holds out validation and test dialogues from data that comes without them."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import UInt8

from jaxdialog.errors import UserError
from jaxdialog.types import SPLITS, Dialogue

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 2000  # of distinct contexts, for each missing split
_NOT_LETTERS = re.compile(r"[\W_]+")


def fold(text: str) -> str:
    """Lower-cased letters and digits: what is left of a text when duplicates are looked for."""
    return _NOT_LETTERS.sub("", text.lower())


def _context_hash(dialogue: Dialogue) -> bytes:
    """Duplicates, and different replies to one context, have the same hash and so stay together."""
    context = "".join(dialogue.persona + dialogue.turns[:-1])
    return hashlib.blake2b((fold(context) or context).encode(), digest_size=8).digest()


def assign_splits(dialogues: Iterable[Dialogue], missing: Sequence[str], source: str) -> UInt8[np.ndarray, "N"]:
    """Each dialogue's index into SPLITS. It depends on the set of dialogues alone: not on their order, nor the seed."""
    hashes = np.fromiter(map(_context_hash, dialogues), "S8").view(">u8").astype(np.uint64)
    distinct = np.unique(hashes)
    if len(distinct) <= len(missing):
        raise UserError(
            f"{source} has {len(distinct)} usable dialogues with different contexts, too few to hold out "
            f"{' and '.join(missing)}; add more (twenty are enough), each of two turns or more."
        )
    count = min(max(1, round(HELD_OUT_SHARE * len(distinct))), MOST_HELD_OUT)
    assigned = np.zeros(len(hashes), np.uint8)
    for place, split in enumerate(missing):
        assigned[(hashes >= distinct[place * count]) & (hashes < distinct[(place + 1) * count])] = SPLITS.index(split)
    return assigned
