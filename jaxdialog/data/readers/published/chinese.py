"""Takes segmentation's spaces out of Chinese text, and leaves every other character as it is."""

import re
from collections.abc import Sequence

# Digits, and scripts that put spaces between words: Latin, its combining accents, Greek, Cyrillic and Hangul.
_LETTER = "[0-9A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u052f\uac00-\ud7a3]"
_BETWEEN_WORDS = re.compile(f" (?= *{_LETTER})(?:(?<={_LETTER} )|(?<={_LETTER}[,.!?:;] ))")
_TWO_CHARACTERS_TOGETHER = re.compile(r"\S\S")


def unsegmented(turns: Sequence[str]) -> tuple[str, ...]:
    """`听 my song 吧` gives `听my song吧`. Where all characters stand apart, as in `打 c a l l`, no space stays."""
    whole = "\t".join(turns)
    if "\ufeff" in whole or "\xa0" in whole:
        return unsegmented([turn.replace("\ufeff", "").replace("\xa0", " ") for turn in turns])
    if " " not in whole:
        return tuple(turns)
    if _TWO_CHARACTERS_TOGETHER.search(whole) and _BETWEEN_WORDS.search(whole):
        return tuple(" ".join(run.replace(" ", "") for run in _BETWEEN_WORDS.split(turn)) for turn in turns)
    return tuple([turn.replace(" ", "") for turn in turns])
