"""Blocked words, as an automaton over the reply's bytes, so that no way of splitting a word into tokens gets past."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int16

from jaxdialog.errors import UserError

BLOCKED = 1  # the state that no hypothesis may enter; replies start in state 0
MOST_CELLS = 2**29  # states x token ids

_IDLE_SPACES = re.compile(rb"(?<![a-z0-9]) | (?![a-z0-9])")


class _State(NamedTuple):
    begun: frozenset[bytes] = frozenset()  # the beginnings of words that the text ends with
    after_letter: bool = False  # an ASCII letter or digit, but for spaces
    after_space: bool = False
    owed: int = 0  # bytes that the last character still lacks


def _forms(word: str) -> set[bytes]:
    """Spaces count only between letters, since a reader is not shown those in `don ' t` or between hanzi."""
    word = " ".join(word.split())
    cases = (word, word.lower(), word.upper(), word.capitalize())
    spellings = (re.sub("['’]", apostrophe, case) for case in cases for apostrophe in "'’")
    return {_IDLE_SPACES.sub(b"", spelling.encode().lower()) for spelling in spellings}


def transitions(words: Sequence[str], pieces: Sequence[bytes]) -> Int16[np.ndarray, "S V"]:
    """The state after each token. A token is blocked if it finishes a word and does not itself carry that word on."""
    forms = {form for word in words for form in _forms(word)}
    by_byte, ends_word = _byte_automaton(forms, min(2**15, MOST_CELLS // len(pieces)))
    table = np.tile(np.arange(len(by_byte), dtype=np.int16), (len(pieces), 1))
    lengths = np.array(list(map(len, pieces)))
    for place in range(lengths.max()):
        going = np.flatnonzero(lengths > place)
        column = np.array([pieces[token][place] for token in going.tolist()])
        for byte in np.unique(column):
            tokens = going[column == byte]
            table[tokens] = by_byte[:, byte][table[tokens]]
    return np.ascontiguousarray(np.where(ends_word[table], np.int16(BLOCKED), table).T)


def _byte_automaton(words: set[bytes], most_states: int) -> tuple[np.ndarray, np.ndarray]:
    """Case is ignored. Runs of ASCII letters and digits match only whole; Chinese matches anywhere."""
    beginnings = {word[:length] for word in words for length in range(1, len(word) + 1)}
    if 2 * len(beginnings) + 8 > most_states:  # each may come with and without a space after it
        raise UserError(
            f"blocked_words is too long: this model allows about {most_states // 2:,} bytes of words in all."
        )

    def follow(state: _State | None, byte: bytes) -> _State | None:
        # Broken UTF-8 is left out of a reply's text, where it could hide inside a word.
        if state is None or (0x80 <= byte[0] < 0xC0) != (state.owed > 0) or byte[0] in (0xC0, 0xC1) or byte[0] > 0xF4:
            return None
        both_letters = state.after_letter and byte.isalnum()
        within_word = both_letters and not state.after_space
        if state.begun & words and not within_word:
            return None
        if byte.isspace():
            return state._replace(after_space=True) if state.after_letter and state.begun else _State(state.begun)
        addition = b" " + byte if both_letters and state.after_space else byte
        longer = {beginning + addition for beginning in state.begun} | (set() if within_word else {byte})
        owed = state.owed - 1 if state.owed else sum(byte[0] >= lead for lead in (0xC0, 0xE0, 0xF0))
        return _State(frozenset(longer & beginnings), byte.isalnum(), False, owed)

    states: list[_State | None] = [_State(), None]
    numbers = {state: number for number, state in enumerate(states)}
    rows: list[list[int]] = []
    for state in states:  # grows as states are found
        rows.append([])
        for byte in range(256):
            after = follow(state, bytes([byte]).lower())
            if after not in numbers:
                numbers[after] = len(states)
                states.append(after)
            rows[-1].append(numbers[after])
    return np.array(rows, np.int16), np.array([state is None or bool(state.begun & words) for state in states])
