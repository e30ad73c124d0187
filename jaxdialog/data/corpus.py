"""A corpus as the config names it: its dialogues by split, a tokenizer trained on it, and its token stores."""

import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxdialog.config import DataConfig
from jaxdialog.console import log
from jaxdialog.data.cache import cached_folder
from jaxdialog.data.readers import READERS
from jaxdialog.data.splitting import assign_splits
from jaxdialog.data.store import StoreWriter, TokenStore
from jaxdialog.data.text_files import TextFile
from jaxdialog.data.tokenizer import SentencePiece, Tokenizer
from jaxdialog.errors import UserError, suggestion
from jaxdialog.types import SPLITS, Dialogue

TOKENIZER_SAMPLE = 20_000_000  # characters, at most


class Corpus:
    def __init__(self, config: DataConfig) -> None:
        if config.format not in READERS:
            raise UserError(f"There is no data.format {config.format}; {suggestion(config.format, READERS)}")
        if not config.path:
            raise UserError("data.path is not set. Give the dialogues with --config.data.path=PATH.")
        self._config, self._reader = config, READERS[config.format]
        self._files = self._reader.locate(Path(config.path).expanduser())

    @property
    def paths(self) -> list[Path]:
        """The files on disk that it reads."""
        return [file if isinstance(file, Path) else Path(file.root.filename or "") for file in self._files.values()]

    @functools.cached_property
    def _inputs(self) -> list:
        """All that decides which dialogues are read: the key of everything cached from them."""
        digests = {}
        for split, file in self._files.items():
            with file.open("rb") as stream:
                digests[split] = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
        return [self._config.format, digests]

    def _read(self, file: TextFile, dropped: Counter[str]) -> Iterator[Dialogue]:
        return filter(None, (tidy(dialogue, dropped) for dialogue in self._reader.read(file)))

    @functools.cached_property
    def _assigned_splits(self) -> np.ndarray | None:
        missing = [split for split in SPLITS if split not in self._files]
        train = self._files["train"]
        return assign_splits(self._read(train, Counter()), missing, str(train)) if missing else None

    def _dialogues(self, source: str, dropped: Counter[str]) -> Iterator[tuple[Dialogue, str]]:
        """The dialogues of one split's file, each with the split that it goes to."""
        splits: Iterable[str] = itertools.repeat(source)
        if source == "train" and self._assigned_splits is not None:
            splits = map(SPLITS.__getitem__, self._assigned_splits.data)
        return zip(self._read(self._files[source], dropped), splits, strict=False)

    def train_tokenizer(self) -> Tokenizer:
        kind, size = self._config.tokenizer, self._config.vocab_size

        def build(folder: Path) -> None:
            train = (dialogue for dialogue, split in self._dialogues("train", Counter()) if split == "train")
            sample = _even_sample(text for dialogue in train for text in dialogue.persona + dialogue.turns)
            if not sample:
                raise self._nothing_in("train")
            log.info("Training a %s tokenizer.", kind)
            (folder / SentencePiece.file_name).write_bytes(SentencePiece.train(sample, kind, size).serialized)

        folder = cached_folder("tokenizers", [self._inputs, kind, size], build)
        return SentencePiece((folder / SentencePiece.file_name).read_bytes())

    def stores(self, tokenizer: Tokenizer) -> dict[str, TokenStore]:
        def build(folder: Path) -> None:
            writers = {split: StoreWriter(folder / split, tokenizer) for split in SPLITS}
            dropped: Counter[str] = Counter()
            for source in self._files:
                for dialogue, split in self._dialogues(source, dropped):
                    writers[split].add(dialogue)
            for writer in writers.values():
                writer.close()
            (folder / "dropped.json").write_text(json.dumps(dropped))

        folder = cached_folder("tokens", [self._inputs, tokenizer.sha256], build)
        for what, count in json.loads((folder / "dropped.json").read_text()).items():
            log.info("Left out: %s %s.", f"{count:,}", what)
        stores = {split: TokenStore(folder / split, tokenizer) for split in SPLITS}
        for split, store in stores.items():
            if not len(store):
                raise self._nothing_in(split)
        return stores

    def _nothing_in(self, split: str) -> UserError:
        return UserError(f"{self._files[split]} has no dialogue with a reply; each needs two turns or more.")


def without_blanks(texts: Iterable[str]) -> tuple[str, ...]:
    """Training text and typed text both pass through here."""
    return tuple(filter(None, map(str.strip, texts)))


def tidy(dialogue: Dialogue, dropped: Counter[str]) -> Dialogue | None:
    """Strips each turn, and drops and counts what cannot be learnt from."""
    turns, persona, is_reply = without_blanks(dialogue.turns), without_blanks(dialogue.persona), dialogue.is_reply
    if len(turns) < len(dialogue.turns):
        dropped["empty turns"] += len(dialogue.turns) - len(turns)
        is_reply = is_reply and tuple(itertools.compress(is_reply, map(str.strip, dialogue.turns)))
    if is_reply and not persona:
        is_reply = (False, *is_reply[1:])  # nothing precedes the first turn
    if len(turns) < 2 if is_reply is None else not any(is_reply):
        dropped["dialogues without a reply"] += 1
        return None
    return Dialogue(turns, persona, is_reply)


def _even_sample(texts: Iterable[str]) -> list[str]:
    """Every text, or every second, fourth, … so that the sample is bounded and spans the whole stream."""
    sample: list[str] = []
    stride, characters = 1, 0
    for index, text in enumerate(texts):
        if index % stride == 0:
            sample.append(text)
            characters += len(text)
            while characters > TOKENIZER_SAMPLE and len(sample) > 1:
                sample, stride = sample[::2], stride * 2
                characters = sum(map(len, sample))
    return sample
