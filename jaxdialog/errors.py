"""The errors that reach a user as one line instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message says what is wrong and what to do."""


class Interrupted(Exception):
    """A signal stopped the work, and what was done has been saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest match, or else all that are known."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}."
