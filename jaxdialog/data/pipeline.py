"""The order of rows. A training batch is a function of the seed and the step, so resuming needs only the step."""

import contextlib
from collections.abc import Iterator

import grain
import numpy as np

from jaxdialog.types import PackedBatch, Rows


@contextlib.contextmanager
def training_batches(rows: Rows, batch_size: int, seed: int, done_steps: int) -> Iterator[Iterator[PackedBatch]]:
    """Endless, reshuffled at each epoch, and built ahead by one thread."""
    order = grain.MapDataset.range(len(rows)).shuffle(seed).repeat()
    batches = order[done_steps * batch_size :].batch(batch_size, batch_fn=np.array).map(rows.batch)
    iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    with contextlib.closing(iterator):
        yield iterator


def ordered_batches(rows: Rows, batch_size: int) -> Iterator[PackedBatch]:
    """Each row once. Empty rows fill the last batch."""
    for first in range(0, len(rows), batch_size):
        numbers = np.arange(first, first + batch_size)
        yield rows.batch(np.where(numbers < len(rows), numbers, -1))
