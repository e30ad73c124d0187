"""Text in, ranked text out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdialog.data.corpus import without_blanks
from jaxdialog.data.text_files import strings
from jaxdialog.decoding.options import Decoder, Options
from jaxdialog.decoding.ranking import RANKERS, Candidate
from jaxdialog.decoding.scheduler import Scheduler
from jaxdialog.errors import UserError
from jaxdialog.families import build_layout
from jaxdialog.loading import LoadedModel
from jaxdialog.types import Dialogue

CONTEXTS_AT_ONCE = 4096  # read, sorted by length and decoded together; this bounds memory


class Reply(NamedTuple):
    text: str
    score: float


class Responder:
    def __init__(self, loaded: LoadedModel) -> None:
        self.config, self.tokenizer = loaded.config, loaded.tokenizer
        self._layout = build_layout(loaded.config)
        spare_ids = (0, self.config.data.vocab_size - len(self.tokenizer))
        is_banned = np.pad(self.tokenizer.byte_lengths == 0, spare_ids, constant_values=True)
        is_banned[self.tokenizer.marker] = False
        is_blank = np.pad(self.tokenizer.is_blank, spare_ids)
        self._scheduler = Scheduler(
            loaded.model, loaded.params, self.tokenizer.marker, is_banned, is_blank, self._layout.max_reply
        )

    def reply(self, turns: Sequence[str], persona: Sequence[str] = (), decoder: str = "greedy", **options: Any) -> str:
        """The next turn. `options` are `best_of`, `rank`, `max_tokens`, `temperature` and `seed`."""
        context = Dialogue(strings(turns, "turns"), strings(persona, "persona"))
        return next(self.respond([context], Options(Decoder.parse(decoder), **options)))[0].text

    def respond(
        self, contexts: Iterable[Dialogue], options: Options, on_finish: Callable[[], None] = lambda: None
    ) -> Iterator[list[Reply]]:
        """Each context's candidates, best first, in the order of the contexts."""
        contexts, done = iter(contexts), 0
        while window := list(itertools.islice(contexts, CONTEXTS_AT_ONCE)):
            ranked = {}
            for index, candidates in self._scheduler.decode(self.prompts(window, options.max_tokens), options, done):
                ranked[index] = self._rank(candidates, options)
                on_finish()
            yield from map(ranked.__getitem__, range(len(window)))
            done += len(window)

    def prompts(self, contexts: Sequence[Dialogue], max_tokens: int | None = None) -> list[list[int]]:
        """The reply keeps its whole budget: the context gives way."""
        positions = self.config.model.positions or 0
        room = positions - (max_tokens or self._layout.max_reply)
        if room < 2:
            raise UserError(
                f"max_tokens is {max_tokens}, but this model has {positions} positions; {positions - 2} is the most."
            )
        layout = dataclasses.replace(self._layout, max_context=min(self._layout.max_context, room))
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

    def _rank(self, candidates: list[Candidate], options: Options) -> list[Reply]:
        if not candidates:
            raise UserError(
                "The model gives no finite probabilities, so its weights are damaged; try another checkpoint."
            )
        ranker = RANKERS[options.ranker]
        replies = [Reply(self.tokenizer.decode(each.tokens).strip(), ranker(each)) for each in candidates]
        return sorted(replies, key=lambda reply: (not reply.text, -reply.score))
