"""Text in, ranked text out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxdialog.console import log
from jaxdialog.data.corpus import without_blanks
from jaxdialog.decoding.options import Options
from jaxdialog.decoding.pool import bucket
from jaxdialog.decoding.ranking import RANKERS, Candidate
from jaxdialog.decoding.scheduler import Scheduler
from jaxdialog.errors import UserError
from jaxdialog.families import build_layout
from jaxdialog.loading import LoadedModel
from jaxdialog.sharding import make_mesh
from jaxdialog.training import validation
from jaxdialog.types import Dialogue, PackedBatch

CONTEXTS_AT_ONCE = 4096  # read, sorted by length and decoded together; this bounds memory


class Reply(NamedTuple):
    text: str
    score: float  # by the ranker
    tokens: int  # before the end marker
    ended: bool  # False if the length limit cut it


class Responder:
    """Text is taken and given in the corpus's own form. `Chatbot` is for text that people type and read."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.config, self.tokenizer, self._loaded = loaded.config, loaded.tokenizer, loaded
        self._layout = layout = build_layout(loaded.config)
        spare_ids = self.config.data.vocab_size - len(self.tokenizer)
        pieces, is_blank = self.tokenizer.pieces + [b""] * spare_ids, np.pad(self.tokenizer.is_blank, (0, spare_ids))
        positions = self.config.model.positions or 0
        # Any more, and too little of the context would be left for the reply to answer it.
        self.longest_reply = max(layout.max_reply, positions - min(layout.max_context, max(2, positions // 4)))
        self.scheduler = Scheduler(
            loaded.model, loaded.params, pieces, is_blank, self.tokenizer.marker, layout.max_context, layout.max_reply
        )

    def respond(
        self,
        contexts: Iterable[Dialogue],
        options: Options,
        on_finish: Callable[[], None] = lambda: None,
        first_example: int = 0,
        window_size: int | None = None,
    ) -> Iterator[list[Reply]]:
        """Each context's candidates, best first, in the order of the contexts. Their draws are numbered from
        `first_example`, and they come a window at a time."""
        contexts, done, unfinished = iter(contexts), 0, 0
        if (room := self._context_room(options.max_tokens)) < self._layout.max_context:
            log.info("max_tokens leaves %d tokens for the context, instead of %d.", room, self._layout.max_context)
        while window := list(itertools.islice(contexts, window_size or CONTEXTS_AT_ONCE)):
            ranked = {}
            prompts = self.prompts(window, options.max_tokens)
            for index, candidates in self.scheduler.decode(prompts, options, first_example + done):
                ranked[index] = self.rank(candidates, options)
                unfinished += not ranked[index][0].ended
                on_finish()
            yield from map(ranked.__getitem__, range(len(window)))
            done += len(window)
        if unfinished:
            log.info("%s: %d of %d replies were cut at the length limit.", options.decoder.name, unfinished, done)

    def _context_room(self, max_tokens: int | None) -> int:
        """The reply keeps its whole budget: the context gives way."""
        if (max_tokens or 0) > self.longest_reply:
            raise UserError(
                f"max_tokens is {max_tokens}, but the model's positions leave room for {self.longest_reply} at most."
            )
        return min(
            self._layout.max_context, (self.config.model.positions or 0) - (max_tokens or self._layout.max_reply)
        )

    def prompts(self, contexts: Sequence[Dialogue], max_tokens: int | None = None) -> list[list[int]]:
        layout = dataclasses.replace(self._layout, max_context=self._context_room(max_tokens))
        # A persona is one turn. Each turn takes at least two tokens, so older ones than these cannot fit.
        texts = [
            (" ".join(without_blanks(context.persona)), *without_blanks(context.turns)[-layout.max_context :])
            for context in contexts
        ]
        encoded = iter(self.tokenizer.encode(list(itertools.chain.from_iterable(texts))))
        return [
            layout.prompt(next(encoded), list(itertools.islice(encoded, len(each) - 1)), self.tokenizer.marker)
            for each in texts
        ]

    def rank(self, candidates: list[Candidate], options: Options) -> list[Reply]:
        if not candidates:
            raise UserError("No reply has a finite probability: the options forbid all, or the weights are damaged.")
        ranker, penalty = RANKERS[options.ranker], options.length_penalty
        replies = [
            Reply(self.tokenizer.decode(each.tokens).strip(), ranker(each, penalty), len(each.tokens), each.ended)
            for each in candidates
        ]
        return sorted(replies, key=lambda reply: (not reply.text, -reply.score))

    def teacher_force(self, context: Dialogue, reply: str) -> Candidate:
        """A given reply, with its end marker."""
        (ids,), longest = self.tokenizer.encode([reply.strip()]), self.longest_reply
        if len(ids) > longest:
            raise UserError(f"The reply has {len(ids):,} tokens, and this model can score {longest} at most.")
        (prompt,) = self.prompts([context], max(len(ids), self._layout.max_reply))
        tokens = [*prompt, *ids, self.tokenizer.marker]
        places = np.arange(bucket(len(tokens) - 1))[None]
        is_used = places < len(tokens) - 1
        inputs, targets = (np.resize(tokens[shift:], places.shape) for shift in (0, 1))
        arrays = inputs, targets, places * is_used, is_used * 1, is_used & (places >= len(prompt) - 1), places < 0
        batch, mesh = PackedBatch(*jax.device_put(arrays)), make_mesh(devices=jax.local_devices()[:1])
        return Candidate(ids, True, -validation.measure(self._loaded.model, self._loaded.params, [batch], mesh).nll)
