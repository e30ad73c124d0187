"""Holds out validation and test dialogues from data that comes without them."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import UInt8

from jaxdialog.errors import UserError
from jaxdialog.types import SPLITS, Dialogue

HELD_OUT_SHARE = 0.05  # of distinct contexts, for each missing split
MOST_DIALOGUES, MOST_DOCUMENTS = 2000, 200
_NOT_LETTERS = re.compile(r"[\W_]+")


def fold(text: str) -> str:
    """Lower-cased letters and digits: what is left of a text when duplicates are looked for."""
    return _NOT_LETTERS.sub("", text.lower())


def _context_hash(dialogue: Dialogue) -> bytes:
    """Duplicates, and different replies to one context, have the same hash and so stay together."""
    context = "".join(dialogue.persona + dialogue.turns[:-1]) or dialogue.turns[0][:500]  # a document has no context
    return hashlib.blake2b((fold(context) or context).encode(), digest_size=8).digest()


def assign_splits(
    dialogues: Iterable[Dialogue], missing: Sequence[str], source: str, is_documents: bool
) -> UInt8[np.ndarray, "N"]:
    """Each dialogue's index into SPLITS. It depends on the set of dialogues alone: not on their order, nor the seed."""
    hashes = np.fromiter(map(_context_hash, dialogues), "S8").view(">u8").astype(np.uint64)
    distinct = np.unique(hashes)
    if len(distinct) <= len(missing):
        what = "different documents" if is_documents else "dialogues with a reply and a context of their own"
        raise UserError(
            f"{source} has {len(distinct)} {what}, too few to hold out {' and '.join(missing)}; twenty are enough."
        )
    count = min(max(1, round(HELD_OUT_SHARE * len(distinct))), MOST_DOCUMENTS if is_documents else MOST_DIALOGUES)
    assigned = np.zeros(len(hashes), np.uint8)
    for place, split in enumerate(missing):
        assigned[(hashes >= distinct[place * count]) & (hashes < distinct[(place + 1) * count])] = SPLITS.index(split)
    return assigned
