"""The order of rows. A training batch is a function of the seed and the step, so resuming needs only the step."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import grain
import numpy as np

from jaxdialog.types import Batch, Rows

Share = Callable[[np.ndarray], np.ndarray]  # from a batch's row numbers to those that this host builds


@contextlib.contextmanager
def training_batches(
    rows: Rows, batch_size: int, seed: int, done_steps: int, weights: Sequence[float] = (), share: Share = np.asarray
) -> Iterator[Iterator[Batch]]:
    """Endless, reshuffled at each epoch, and built ahead by one thread. Weights are the sources' shares of rows."""

    def shuffled(starts: Sequence[int]) -> list[grain.MapDataset]:
        return [grain.MapDataset.range(*bounds).shuffle(seed).repeat() for bounds in itertools.pairwise(starts)]

    def mixed(parts: list[grain.MapDataset], shares: Sequence[float]) -> grain.MapDataset:
        return grain.MapDataset.mix(parts, shares) if len(parts) > 1 else parts[0]

    def build(numbers: np.ndarray) -> Batch:
        return rows.batch(share(numbers), bisect.bisect_right(rows.group_starts, numbers[0]) - 1)

    orders = [mixed(shuffled(rows.source_starts), weights)] if weights else shuffled(rows.group_starts)
    order = mixed([each.batch(batch_size, batch_fn=np.array) for each in orders], np.diff(rows.group_starts).tolist())
    batches = order[done_steps:].map(build)
    iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(iterator):
        yield iterator


def ordered_batches(rows: Rows, batch_size: int, share: Share = np.asarray) -> Iterator[Batch]:
    """Each row once. Empty rows fill each group's last batch."""
    for group, (start, end) in enumerate(itertools.pairwise(rows.group_starts)):
        for first in range(start, end, batch_size):
            numbers = np.arange(first, first + batch_size)
            yield rows.batch(share(np.where(numbers < end, numbers, -1)), group)
