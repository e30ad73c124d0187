"""Bootstrap intervals and paired tests. Dialogues are resampled whole, since their turns are not independent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
_ENDS = (0.025, 0.975)


class Figure(NamedTuple):
    value: float
    deviations: np.ndarray  # how far each dialogue pulls the value, times the number of examples; they sum to 0


Row = dict[str, Figure]


def mean(scores: np.ndarray, dialogues: np.ndarray) -> Figure:
    """`dialogues` numbers each example's dialogue, from 0 and without gaps."""
    value = float(scores.mean())
    return Figure(value, np.bincount(dialogues, scores - value).astype(np.float32))


def jackknife(value: float, without: np.ndarray, dialogues: np.ndarray) -> Figure:
    """A figure of the whole set, given what it would be without each dialogue.

    It is never computed on a resample: a third of one is repeats, which would put MiDist's interval far below MiDist.
    """
    scale = len(dialogues) * (1 - 1 / len(without))
    return Figure(float(value), ((without.mean() - without) * scale).astype(np.float32))


def _shifts(deviations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[..., dialogues] to [resamples, ...]. The draws depend only on the number of dialogues."""
    generator, count = np.random.default_rng(0), len(sizes)
    table = np.vstack([deviations.reshape(-1, count), sizes]).astype(np.float32)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    sums = np.array([table @ times.astype(np.float32) for times in draws], np.float64)
    return (sums[:, :-1] / sums[:, -1:]).reshape(RESAMPLES, *deviations.shape[:-1])


def _values(seeds: Sequence[Row], keys: Sequence[str]) -> np.ndarray:
    return np.array([[row[key].value for key in keys] for row in seeds])


def _resampled(seeds: Sequence[Row], keys: Sequence[str], sizes: np.ndarray) -> np.ndarray:
    """The mean over seeds, [resamples, keys]."""
    deviations = np.array([[row[key].deviations for key in keys] for row in seeds], np.float32).mean(axis=0)
    return _values(seeds, keys).mean(axis=0) + _shifts(deviations, sizes)


def _seed_shifts(*sides: np.ndarray) -> np.ndarray | float:
    """Each side's [seeds, keys] to [resamples, keys], by Welch's t: a few seeds, resampled, never leave their range."""
    if not (spreads := [(each.var(axis=0, ddof=1) / len(each), len(each) - 1) for each in sides if len(each) > 1]):
        return 0
    from scipy.special import stdtrit

    variance = sum(part for part, _ in spreads)
    degrees = variance**2 / np.maximum(sum(part**2 / free for part, free in spreads), 1e-300)
    levels = (np.random.default_rng(1).permutation(RESAMPLES)[:, None] + 0.5) / RESAMPLES
    return stdtrit(np.maximum(degrees, 1), levels) * np.sqrt(variance)


def _shared_keys(rows: Sequence[Row]) -> list[str]:
    return [key for key in rows[0] if all(key in row for row in rows)]


def _mean_value(seeds: Sequence[Row], key: str) -> float:
    return sum(row[key].value for row in seeds) / len(seeds)


def summarise(seeds: Sequence[Row], sizes: np.ndarray) -> dict:
    """The values and their 95% `intervals`, which one dialogue cannot give. `sizes` counts each one's examples."""
    keys = _shared_keys(seeds)
    lowest = [-100 if key.startswith("emb_") else 0 for key in keys]
    highest = [np.inf if key == "length" else 100 for key in keys]
    drawn = _resampled(seeds, keys, sizes) + _seed_shifts(_values(seeds, keys))
    ends = np.quantile(drawn, _ENDS, axis=0).clip(lowest, highest).round(4).T.tolist()
    intervals = dict(zip(keys, ends, strict=True)) if len(sizes) > 1 else {}
    return {key: _mean_value(seeds, key) for key in keys} | {"intervals": intervals}


def paired_test(
    first: Sequence[Row], second: Sequence[Row], sizes: np.ndarray, same_runs: bool = False
) -> dict[str, dict]:
    """First minus second, on the same resampled dialogues. p is two-sided, and at least 2 / (RESAMPLES + 1).

    Two decoders of the `same_runs` are paired by seed too.
    """
    keys, results = _shared_keys([*first, *second]), {}
    differences = _resampled(first, keys, sizes) - _resampled(second, keys, sizes)
    one, other = _values(first, keys), _values(second, keys)
    differences += _seed_shifts(one - other) if same_runs else _seed_shifts(one, other)
    for key, drawn in zip(keys, differences.round(4).T, strict=True):  # rounded, so that a tie is one
        ours, theirs = _mean_value(first, key), _mean_value(second, key)
        results[key] = {
            "first": ours,
            "second": theirs,
            "difference": ours - theirs,
            "interval": np.quantile(drawn, _ENDS).round(4).tolist(),
            "p": min(1.0, 2 * (1 + int(min(np.sum(drawn <= 0), np.sum(drawn >= 0)))) / (RESAMPLES + 1)),
        }
    return results
