"""The host's side of one compiled loop: fills its slots with waiting prompts, and collects what they give."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdialog.decoding import loop
from jaxdialog.decoding.options import Options
from jaxdialog.decoding.ranking import Candidate
from jaxdialog.decoding.search import Settings, Vocabulary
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
    power = max(32, power_of_two(length))
    return power * 3 // 4 if 32 < length <= power * 3 // 4 else power


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(eq=False)
class Job:
    prompt: Sequence[int]  # ends with the marker
    options: Options
    max_tokens: int
    example: int  # with the seed, all that its random draws depend on

    @property
    def width(self) -> int:
        return bucket(len(self.prompt) - 1)

    @property
    def settings(self) -> Settings:
        options, decoder = self.options, self.options.decoder
        whole_numbers = self.max_tokens, options.min_tokens, options.no_repeat_ngram, decoder.top_k or math.inf
        numbers = options.temperature, decoder.top_p or 1, options.length_penalty, options.repetition_cost
        values: Any = (
            *np.array([options.seed, self.example], np.uint32),
            *np.minimum(whole_numbers, 2**30).astype(np.int32),
            *np.array(numbers, np.float32),
        )
        return Settings(*values)


class Update(NamedTuple):
    job: Job
    tokens: list[int]  # so far, if there is only one hypothesis, whose tokens are therefore final
    candidates: list[Candidate] | None  # once the job has finished


class Pool:
    """Grows to fit what waits, within the budget. Sizes are rounded up so that similar work shares compiled loops."""

    def __init__(self, program: loop.Program, params: Params, vocabulary: Vocabulary, max_context: int, growth: int):
        self._program, self._params, self._vocabulary = program, params, vocabulary
        self._max_context, self._growth = max_context, growth
        self._budget = CPU_BUDGET if on_cpu() else ACCELERATOR_BUDGET
        self._waiting: deque[Job] = deque()
        self._busy: dict[int, Job] = {}  # by slot
        self._slots: Any = None
        self._count = self._context_length = self._widest = 0
        self._slot_bytes: dict[int, int] = {}  # by context length

    def __len__(self) -> int:
        return len(self._waiting) + len(self._busy)

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._widest = max(self._widest, job.width)

    def cancel(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        self._busy = {place: other for place, other in self._busy.items() if other is not job}

    def advance(self, most_steps: int | None) -> list[Update]:
        """Takes so many steps and reports on every job; or with None, runs until it can refill or has finished."""
        can_admit = bool(self._waiting) and self._grow()
        while can_admit and self._waiting and self._count - len(self._busy) >= self._group_size(most_steps):
            self._admit(self._group_size(most_steps))
        until_free = self._group_size(most_steps) if can_admit and self._waiting else self._count
        slots = self._slots._replace(is_busy=jax.device_put(np.isin(np.arange(self._count), list(self._busy))))
        limits = np.int32(until_free), np.int32(most_steps or 2**30)
        slots = self._slots = loop.run(self._program, self._params, slots, self._vocabulary, *limits)
        is_busy, live, finished = jax.device_get((slots.is_busy, slots.live, slots.finished))

        updates, marker = [], int(self._vocabulary.marker)
        for place, job in list(self._busy.items()):
            if not is_busy[place]:
                rows = zip(finished.tokens[place], finished.log_prob[place].tolist(), strict=True)
                candidates = [
                    _candidate(job, row[row != marker].tolist(), total) for row, total in rows if total > -np.inf
                ]
                updates.append(Update(self._busy.pop(place), [], candidates))
            elif most_steps and job.options.streams:
                row = live.tokens[place, 0]
                updates.append(Update(job, row[row != marker].tolist(), None))
        return updates

    def _group_size(self, most_steps: int | None) -> int:
        """Prompts prefilled together. Callers who watch each step would rather not wait for company."""
        return 1 if most_steps else max(1, min(self._budget.prefill_tokens // self._waiting[0].width, self._count // 8))

    def _grow(self) -> bool:
        """False while busy slots are too many to be made as long as a waiting prompt needs."""
        context_length = max(self._widest, min(max(128, power_of_two(self._widest)), bucket(self._max_context - 1)))
        settings = self._waiting[0].settings
        most, wanted = self._most_slots(context_length, settings), 1
        if self._busy and self._count > most:
            return False
        while wanted < len(self):
            wanted *= self._growth
        count = min(max(self._count, wanted), most)
        if (count, context_length) != (self._count, self._context_length):
            larger = loop.empty_slots(self._program, self._params, settings, count, context_length)
            self._slots = loop.write(larger, np.arange(self._count), self._slots) if self._busy else larger
            self._count, self._context_length = count, context_length
        return True

    def _most_slots(self, context_length: int, settings: Settings) -> int:
        if context_length not in self._slot_bytes:
            one = loop.empty_slots.eval_shape(self._program, self._params, settings, 1, context_length)
            self._slot_bytes[context_length] = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
        by_memory = self._budget.cache_bytes // self._slot_bytes[context_length]
        return max(1, min(by_memory, self._budget.hypotheses // self._program.strategy.width))

    def _admit(self, size: int) -> None:
        width = self._waiting[0].width
        jobs = list(itertools.takewhile(lambda job: job.width == width, itertools.islice(self._waiting, size)))
        places = np.full(size, self._count)  # spare rows are written nowhere
        tokens, lengths = np.zeros((size, width), np.int32), np.zeros(size, np.int32)
        free = [place for place in range(self._count) if place not in self._busy]
        for row, job in enumerate(jobs):
            self._busy[free[row]] = self._waiting.popleft()
            places[row], lengths[row] = free[row], len(job.prompt) - 1
            tokens[row, : lengths[row]] = job.prompt[:-1]
        settings = jax.tree.map(lambda *values: np.resize(values, size), *(job.settings for job in jobs))
        prompt = Prompt(jax.device_put(tokens), jax.device_put(lengths), self._vocabulary.marker)
        started = loop.start(self._program, self._params, prompt, settings)
        self._slots = loop.write(self._slots, places, started)


def _candidate(job: Job, tokens: list[int], total: float) -> Candidate:
    """The search paid for each repeat; a candidate's log-probability is the model's own."""
    repeats = len(tokens) - len(set(tokens))
    return Candidate(tokens, len(tokens) < job.max_tokens, total + repeats * job.options.repetition_cost)
