"""Takes segmentation's spaces out of Chinese text, and leaves every other character as it is."""

import re
from collections.abc import Sequence

_LATIN = "[0-9A-Za-zÀ-ÖØ-öø-ɏ]"
_BETWEEN_LATIN_WORDS = re.compile(f" (?= *{_LATIN})(?:(?<={_LATIN} )|(?<={_LATIN}[,.!?:;] ))")
_TWO_CHARACTERS_TOGETHER = re.compile(r"\S\S")


def unsegmented(turns: Sequence[str]) -> tuple[str, ...]:
    """`听 my song 吧` gives `听my song吧`. Where all characters stand apart, as in `打 c a l l`, no space stays."""
    whole = "\t".join(turns)
    if "\ufeff" in whole:
        return unsegmented([turn.replace("\ufeff", "") for turn in turns])
    if " " not in whole:
        return tuple(turns)
    if _TWO_CHARACTERS_TOGETHER.search(whole) and _BETWEEN_LATIN_WORDS.search(whole):
        return tuple(" ".join(run.replace(" ", "") for run in _BETWEEN_LATIN_WORDS.split(turn)) for turn in turns)
    return tuple([turn.replace(" ", "") for turn in turns])
