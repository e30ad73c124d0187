"""Perplexity and the paper's table for a model on one split."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxdialog.console import log, progress_bar
from jaxdialog.data import pipeline
from jaxdialog.data.store import TokenStore
from jaxdialog.decoding.options import Options
from jaxdialog.families import build_layout
from jaxdialog.loading import LoadedModel
from jaxdialog.metrics import paper
from jaxdialog.responder import Reply, Responder
from jaxdialog.sharding import make_mesh
from jaxdialog.training import validation
from jaxdialog.training.memory import default_microbatch
from jaxdialog.types import Dialogue


class Example(NamedTuple):
    context: Dialogue
    references: list[str]


class Decoded(NamedTuple):
    options: Options
    replies: list[Reply]
    scores: dict[str, float]


def examples(store: TokenStore, turns: str, references: str = "own") -> list[Example]:
    """One for each reply (`all`), or for each dialogue's last reply (`last`, as in the paper).

    With `shared` references, all replies to one context make one example.
    """
    found = []
    for dialogue in store.dialogues():
        places = [place for place, is_reply in enumerate(dialogue.is_reply or ()) if is_reply]
        for place in places if turns == "all" else places[-1:]:
            found.append(Example(Dialogue(dialogue.turns[:place], dialogue.persona), [dialogue.turns[place]]))
    if references == "own":
        return found
    by_context: dict[Dialogue, list[str]] = {}
    for context, replies in found:
        by_context.setdefault(context, []).extend(replies)
    return list(itertools.starmap(Example, by_context.items()))


def likelihood(loaded: LoadedModel, store: TokenStore) -> dict[str, Any]:
    """Over all replies, each given the context that decoding would give it."""
    rows = build_layout(loaded.config).rows(store, "all")
    if rows.cut_replies:
        log.info(
            "Perplexity covers the first %d tokens of %d longer replies.",
            loaded.config.data.max_reply,
            rows.cut_replies,
        )
    batch_size = min(default_microbatch(rows.row_length), len(rows))
    reply_bytes = 0

    def counted_batches() -> Iterator:
        nonlocal reply_bytes
        with progress_bar("Perplexity", math.ceil(len(rows) / batch_size)) as update:
            for batch in pipeline.ordered_batches(rows, batch_size):
                reply_bytes += int(loaded.tokenizer.byte_lengths[batch.targets[batch.is_reply]].sum())
                yield batch
                update(advance=1)

    mesh = make_mesh(devices=jax.local_devices()[:1])
    measured = validation.measure(loaded.model, loaded.params, counted_batches(), mesh)
    bits_per_byte = measured.loss * measured.tokens / math.log(2) / reply_bytes
    return {"ppl": measured.perplexity, "bits_per_byte": bits_per_byte, "reply_tokens": measured.tokens}


def decode(responder: Responder, chosen: Sequence[Example], options: Options) -> Decoded:
    with progress_bar(options.decoder.name, len(chosen)) as update:
        ranked = responder.respond((example.context for example in chosen), options, lambda: update(advance=1))
        replies = [candidates[0] for candidates in ranked]
    references = [example.references for example in chosen]
    return Decoded(
        options, replies, paper.score([reply.text for reply in replies], references, responder.config.data.unit)
    )
