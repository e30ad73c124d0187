"""The paper's ten columns. docs/metrics.md defines them; its Bleu is a mean of sentence scores, not corpus BLEU."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from jaxdialog.metrics.units import SPLITTERS

COLUMNS = {
    "bleu": "Bleu",
    "b1": "B-1",
    "b2": "B-2",
    "b3": "B-3",
    "b4": "B-4",
    "madist1": "MaDist-1",
    "madist2": "MaDist-2",
    "midist1": "MiDist-1",
    "midist2": "MiDist-2",
    "length": "Length",
}


def _ngrams(tokens: list[str], order: int) -> list[tuple[str, ...]]:
    return list(zip(*(tokens[start:] for start in range(order)), strict=False))


def _precisions(hypothesis: list[str], references: list[list[str]]) -> list[float]:
    """Clipped by the largest count in any reference."""
    precisions = [0.0] * 4
    for order in range(1, 5):
        ngrams = _ngrams(hypothesis, order)
        allowed = functools.reduce(operator.or_, (Counter(_ngrams(reference, order)) for reference in references))
        matches = (Counter(ngrams) & allowed).total()
        if not matches:
            break  # nor can a longer n-gram match
        precisions[order - 1] = matches / len(ngrams)
    return precisions


def score(hypotheses: Sequence[str], references: Sequence[Sequence[str]], unit: str) -> dict[str, float]:
    """`references` holds one or more for each hypothesis. Empty hypotheses count."""
    split = SPLITTERS[unit]
    replies = list(map(split, hypotheses))
    totals = dict.fromkeys(COLUMNS, 0.0)
    for reply, texts in zip(replies, references, strict=True):
        wanted = list(map(split, texts))
        precisions = _precisions(reply, wanted)
        for order, precision in enumerate(precisions, 1):
            totals[f"b{order}"] += precision
        if all(precisions):
            brevity = math.exp(min(0, 1 - min(map(len, wanted)) / len(reply)))
            totals["bleu"] += brevity * math.prod(precisions) ** 0.25
    scores = {key: 100 * total / len(replies) for key, total in totals.items()}

    for order in (1, 2):
        seen: set[tuple[str, ...]] = set()
        count, shares = 0, 0.0
        for reply in replies:
            if ngrams := _ngrams(reply, order):
                seen.update(ngrams)
                count += len(ngrams)
                shares += len(set(ngrams)) / len(ngrams)
        scores[f"madist{order}"] = 100 * shares / len(replies)
        scores[f"midist{order}"] = 100 * len(seen) / max(count, 1)
    scores["length"] = sum(map(len, replies)) / len(replies)
    return scores
