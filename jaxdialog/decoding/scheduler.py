"""The host's side of decoding: groups prompts by length, fills slots, and collects the replies."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Bool

from jaxdialog.decoding import loop
from jaxdialog.decoding.beam import Beam
from jaxdialog.decoding.options import Options
from jaxdialog.decoding.ranking import Candidate
from jaxdialog.decoding.sample import Sample
from jaxdialog.decoding.search import Controls, Hypotheses, Strategy
from jaxdialog.runtime import on_cpu
from jaxdialog.types import Params, Prompt


@dataclass(frozen=True)
class Budget:
    hypotheses: int  # decoded at once
    cache_bytes: int
    prefill_tokens: int  # read at once


CPU_BUDGET = Budget(hypotheses=48, cache_bytes=2**30, prefill_tokens=384)
ACCELERATOR_BUDGET = Budget(hypotheses=1024, cache_bytes=2**32, prefill_tokens=16384)


def bucket(length: int) -> int:
    """The next of 32, 48, 64, 96, 128, 192, …: few enough to compile, and little padding."""
    power = max(32, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 32 < length <= power * 3 // 4 else power


def _strategy(options: Options) -> Strategy:
    decoder = options.decoder
    if decoder.beam:
        return Beam(decoder.beam, options.best_of)
    return Sample(options.best_of, decoder.top_k if decoder.samples and options.temperature > 1e-30 else 1)


@dataclass(frozen=True)
class Scheduler:
    model: nn.Module
    params: Params
    marker: int
    is_banned: Bool[np.ndarray, "V"]
    is_blank: Bool[np.ndarray, "V"]
    max_reply: int  # the default limit. Lower limits share its compiled loop.

    def decode(
        self, prompts: Sequence[Sequence[int]], options: Options, first_example: int = 0
    ) -> Iterator[tuple[int, list[Candidate]]]:
        """Yields each prompt's index and candidates as they finish. Prompts end with the marker.

        Random draws depend on the seed and on `first_example` + index, never on which prompts share a batch.
        """
        if not prompts:
            return
        budget = CPU_BUDGET if on_cpu() else ACCELERATOR_BUDGET
        max_tokens = options.max_tokens or self.max_reply
        reply_length = self.max_reply if max_tokens <= self.max_reply else bucket(max_tokens)
        program = loop.Program(self.model, _strategy(options), reply_length)
        controls = self._controls(options, max_tokens)
        widths = [bucket(len(prompt) - 1) for prompt in prompts]
        count = self._slot_count(program, len(prompts), max(widths), budget)
        slots = loop.empty_slots(program, self.params, count, max(widths))
        waiting = deque(sorted(range(len(prompts)), key=lambda index: -widths[index]))
        busy: dict[int, int] = {}  # slot -> prompt

        def group_size() -> int:
            return max(1, min(budget.prefill_tokens // widths[waiting[0]], count // 8))

        while waiting or busy:
            while waiting and count - len(busy) >= group_size():
                size, width = group_size(), widths[waiting[0]]
                places, seeds = np.full(size, count, np.int32), np.zeros((size, 2), np.uint32)
                tokens, lengths = np.zeros((size, width), np.int32), np.zeros(size, np.int32)
                for row, place in enumerate(itertools.islice((p for p in range(count) if p not in busy), size)):
                    if waiting and widths[waiting[0]] == width:
                        index = busy[place] = waiting.popleft()
                        places[row], seeds[row] = place, (options.seed, first_example + index)
                        lengths[row] = len(prompts[index]) - 1
                        tokens[row, : lengths[row]] = prompts[index][:-1]
                prompt = Prompt(*jax.device_put((tokens, lengths)))
                slots = loop.admit(program, self.params, slots, places, prompt, seeds, controls.marker)
            slots = loop.run(program, self.params, slots, controls, np.int32(group_size() if waiting else count))
            is_busy, finished = jax.device_get((slots.is_busy, slots.finished))
            for place in [place for place in busy if not is_busy[place]]:
                yield busy.pop(place), self._candidates(finished, place, max_tokens)

    def _controls(self, options: Options, max_tokens: int) -> Controls:
        numbers = np.int32(max_tokens), np.float32(options.temperature), np.float32(options.decoder.top_p or 1)
        return Controls(*jax.device_put((np.int32(self.marker), self.is_banned, self.is_blank, *numbers)))

    def _slot_count(self, program: loop.Program, prompts: int, context_length: int, budget: Budget) -> int:
        one = loop.empty_slots.eval_shape(program, self.params, 1, context_length)
        slot_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
        needed = 1 << (prompts - 1).bit_length()  # rounded up, so that similar jobs share a compiled loop
        return max(1, min(needed, budget.hypotheses // program.strategy.width, budget.cache_bytes // slot_bytes))

    def _candidates(self, finished: Hypotheses, place: int, max_tokens: int) -> list[Candidate]:
        candidates = []
        for row, log_prob in zip(finished.tokens[place], finished.log_prob[place].tolist(), strict=True):
            if log_prob > -np.inf:
                tokens = row[row != self.marker].tolist()
                candidates.append(Candidate(tokens, len(tokens) < max_tokens, log_prob))
        return candidates
