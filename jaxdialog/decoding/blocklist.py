"""Blocked words, as an automaton over the reply's bytes, so that no way of splitting a word into tokens gets past."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int16

from jaxdialog.errors import UserError

BLOCKED = 1  # the state that no hypothesis may enter; replies start in state 0
MOST_CELLS = 2**28  # states x token ids

_State = tuple[frozenset[bytes], bool]  # the beginnings of words that the text ends with, and if it ends in a letter


def transitions(words: Sequence[str], pieces: Sequence[bytes]) -> Int16[np.ndarray, "S V"]:
    """The state after each token. A token is blocked if it finishes a word and does not itself carry that word on."""
    forms = {form.encode().lower() for word in words for form in (word.lower(), word.upper(), word.capitalize())}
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
    if len(beginnings) + 3 > most_states:
        raise UserError(f"blocked_words is too long: this model allows about {most_states:,} bytes of words in all.")

    def follow(state: _State | None, byte: bytes) -> _State | None:
        if state is None:
            return None
        open_words, within_word = state[0], state[1] and byte.isalnum()
        if open_words & words and not within_word:
            return None
        longer = {beginning + byte for beginning in open_words} | (set() if within_word else {byte})
        return frozenset(longer & beginnings), byte.isalnum()

    states: list[_State | None] = [(frozenset(), False), None]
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
    return np.array(rows, np.int16), np.array([state is None or bool(state[0] & words) for state in states])
