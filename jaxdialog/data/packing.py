"""Packs windows of a token store into rows ahead of time, so that a batch is a function of its row numbers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxdialog.data.cache import append_array, cached_folder, map_array
from jaxdialog.data.store import REPLY, TokenStore
from jaxdialog.types import PackedBatch

# A window is an optional persona followed by one stretch of the store. All but the length are token offsets.
WINDOW = np.dtype(
    [
        ("persona_start", np.int64),
        ("persona_length", np.int64),
        ("start", np.int64),
        ("counted_from", np.int64),  # earlier tokens were targets in an earlier window
        ("replies_from", np.int64),  # earlier tokens are context, whatever their role
        ("end", np.int64),
    ]
)


def _input_lengths(windows: np.ndarray) -> Int[np.ndarray, "W"]:
    return windows["persona_length"] + windows["end"] - windows["start"] - 1  # the last token is only a target


def fill_rows(lengths: Int[np.ndarray, "W"], row_length: int) -> Int[np.ndarray, "W"]:
    """Each item's row. A row takes the longest items until one or two more would fill it exactly."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for item, length in enumerate(lengths.tolist()):
        waiting[length].append(item)
    # Sets as bits: the lengths that wait, and what each would leave of a row. A length of 0 is always to be had.
    present = sum(1 << length for length in waiting)
    remainders = sum(1 << (row_length - length) for length in (0, *waiting))
    rows, row = [0] * len(lengths), 0
    while present:
        room = row_length
        while fitting := present & ((2 << room) - 1):
            closing = fitting & (remainders >> (row_length - room)) if room < row_length else 0
            length = (closing or fitting).bit_length() - 1
            rows[waiting[length].pop()] = row
            room -= length
            if not waiting[length]:
                present ^= 1 << length
                remainders ^= 1 << (row_length - length)
        row += 1
    return np.array(rows)


def counting(lengths: Int[np.ndarray, "N"]) -> Int[np.ndarray, "M"]:
    """0 … length - 1 for each length, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class PackedRows:
    def __init__(
        self, store: TokenStore, row_length: int, key: Any, windows: Callable[[int, int], Iterable[np.ndarray]]
    ):
        """`windows` yields those of a range of dialogues, in blocks. It is called if nothing is cached under `key`."""

        def build(folder: Path) -> None:
            for name in ("row_starts", "source_starts"):
                append_array(folder / name, [0], np.int64)
            window_count = row_count = 0
            for source in itertools.pairwise(store.source_starts):
                for block in windows(*source):
                    rows = fill_rows(_input_lengths(block), row_length)
                    append_array(folder / "windows", block[np.argsort(rows, kind="stable")], WINDOW)
                    append_array(folder / "row_starts", window_count + np.cumsum(np.bincount(rows)), np.int64)
                    window_count, row_count = window_count + len(block), row_count + rows.max() + 1
                append_array(folder / "source_starts", [row_count], np.int64)

        folder = cached_folder("rows", [store.sha256, row_length, key], build)
        self.store, self.row_length = store, row_length
        self.windows = map_array(folder / "windows", WINDOW)
        self._row_starts = map_array(folder / "row_starts", np.int64)
        self.source_starts: list[int] = map_array(folder / "source_starts", np.int64).tolist()
        self.group_starts = [0, len(self)]

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    @property
    def padding_share(self) -> float:
        return 1 - int(_input_lengths(self.windows).sum()) / (len(self) * self.row_length)

    @property
    def cut_replies(self) -> int:
        """Windows that end inside a turn, and whose end no other window goes on from."""
        ends = self.windows["end"][self.store.tokens[self.windows["end"] - 1] != self.store.tokenizer.marker]
        return int(np.count_nonzero(~np.isin(ends, self.windows["replies_from"])))

    @property
    def cut_contexts(self) -> int:
        windows = self.windows
        return int(np.count_nonzero(windows["start"] > windows["persona_start"] + windows["persona_length"]))

    @property
    def cut_personas(self) -> int:
        """Those that end short of their marker. The lone marker that opens a document is none."""
        windows = self.windows[
            (self.windows["persona_length"] > 0) & (self.windows["persona_start"] < self.windows["start"])
        ]
        last_tokens = self.store.tokens[windows["persona_start"] + windows["persona_length"] - 1]
        return int(np.count_nonzero(last_tokens != self.store.tokenizer.marker))

    def batch(self, rows: Int[np.ndarray, "B"], group: int = 0) -> PackedBatch:
        firsts = self._row_starts[rows]
        counts = np.where(rows < 0, 0, self._row_starts[rows + 1] - firsts)
        place_in_row = counting(counts)
        windows = self.windows[np.repeat(firsts, counts) + place_in_row]
        lengths = _input_lengths(windows)
        window = {name: np.repeat(windows[name], lengths) for name in WINDOW.names or ()}  # of each token
        positions = counting(lengths)

        def read(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            past_persona = positions - window["persona_length"]
            offsets = np.where(past_persona < 0, window["persona_start"] + positions, window["start"] + past_persona)
            # A persona that was cut still ends with the marker.
            return offsets, np.where(past_persona == -1, self.store.tokenizer.marker, self.store.tokens[offsets])

        offsets, targets = read(positions + 1)
        roles = self.store.roles[np.searchsorted(self.store.turn_starts, offsets, side="right") - 1]
        is_reply = (roles == REPLY) & (offsets >= window["replies_from"])
        is_context = ~is_reply & (offsets >= window["counted_from"])

        used = np.bincount(np.repeat(np.arange(len(rows)), counts), lengths, len(rows))
        is_used = np.arange(self.row_length) < used[:, None]

        def lay_out(values: np.ndarray) -> Any:
            array = np.zeros(is_used.shape, bool if values.dtype == bool else np.int32)
            array[is_used] = values
            return array

        segments = np.repeat(place_in_row + 1, lengths)
        return PackedBatch(*map(lay_out, (read(positions)[1], targets, positions, segments, is_reply, is_context)))
