"""The order of rows. A training batch is a function of the seed and the step, so resuming needs only the step."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from jaxdialog.types import PackedBatch, Rows


@contextlib.contextmanager
def training_batches(
    rows: Rows, batch_size: int, seed: int, done_steps: int, weights: Sequence[float] = ()
) -> Iterator[Iterator[PackedBatch]]:
    """Endless, reshuffled at each epoch, and built ahead by one thread. Weights are the sources' shares of rows."""
    ranges = itertools.pairwise(rows.source_starts if weights else (0, len(rows)))
    orders = [grain.MapDataset.range(start, end).shuffle(seed).repeat() for start, end in ranges]
    order = grain.MapDataset.mix(orders, weights) if len(orders) > 1 else orders[0]
    batches = order[done_steps * batch_size :].batch(batch_size, batch_fn=np.array).map(rows.batch)
    iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(iterator):
        yield iterator


def ordered_batches(rows: Rows, batch_size: int) -> Iterator[PackedBatch]:
    """Each row once. Empty rows fill the last batch."""
    for first in range(0, len(rows), batch_size):
        numbers = np.arange(first, first + batch_size)
        yield rows.batch(np.where(numbers < len(rows), numbers, -1))
