"""Scores by which a prompt's candidate replies are ranked. Higher is better."""

from collections.abc import Callable
from typing import NamedTuple


class Candidate(NamedTuple):
    tokens: list[int]  # without the end marker
    ended: bool  # False if the length limit cut it
    log_prob: float  # natural, summed over the tokens and the end marker, before temperature or truncation


def likelihood(candidate: Candidate) -> float:
    """Eq. 5: 2 to the mean log-probability."""
    return 2 ** (candidate.log_prob / (len(candidate.tokens) + candidate.ended))


RANKERS: dict[str, Callable[[Candidate], float]] = {
    "likelihood": likelihood,
    "logprob": lambda candidate: candidate.log_prob,
}
