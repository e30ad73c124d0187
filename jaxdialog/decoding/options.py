"""How to decode, as users say it. Nothing here needs JAX."""

import math
import re
from dataclasses import dataclass

from jaxdialog.config import SEED
from jaxdialog.decoding.ranking import RANKERS
from jaxdialog.errors import UserError, suggestion

MAX_HYPOTHESES = 1024
_GRAMMAR = re.compile(r"greedy|beam:(?P<beam>\d+)|topk:(?P<k>\d+)(,topp:(?P<kp>[^,]+))?|topp:(?P<p>[^,]+)")


@dataclass(frozen=True)
class Decoder:
    """`greedy`, `beam:N`, `topk:K`, `topp:P` or `topk:K,topp:P`."""

    name: str
    beam: int | None = None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def parse(cls, name: str) -> "Decoder":
        match = _GRAMMAR.fullmatch(name)
        if not match:
            raise UserError(
                f"There is no decoder {name!r}; write greedy, beam:5, topk:20, topp:0.9 or topk:20,topp:0.9."
            )
        beam, top_k = (int(match[group]) if match[group] else None for group in ("beam", "k"))
        try:
            top_p = float(text) if (text := match["p"] or match["kp"]) else None
        except ValueError:
            top_p = math.nan
        if top_k == 0 or (beam is not None and not 1 <= beam <= MAX_HYPOTHESES):
            raise UserError(f"In the decoder {name}, k must be at least 1, and a beam from 1 to {MAX_HYPOTHESES}.")
        if top_p is not None and not 0 < top_p <= 1:
            raise UserError(f"In the decoder {name}, p must be a number above 0 and at most 1.")
        return cls(name, beam, top_k, top_p)

    @property
    def samples(self) -> bool:
        return self.top_k is not None or self.top_p is not None


@dataclass(frozen=True)
class Options:
    """An option that means nothing to its decoder is refused, never ignored."""

    decoder: Decoder
    best_of: int = 1
    rank: str | None = None  # None: Eq. 5 among several candidates, else the summed log-probability
    max_tokens: int | None = None  # None: the run's data.max_reply
    temperature: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        name = self.decoder.name
        most = MAX_HYPOTHESES if self.decoder.samples else self.decoder.beam or 1
        if not 1 <= self.best_of <= most:
            raise UserError(
                f"best_of is {self.best_of}, but {name} gives from 1 to {most} candidates; "
                "lower it, widen the beam, or sample with topk:K."
            )
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature must be at least 0, not {self.temperature}.")
        if self.temperature != 1 and not self.decoder.samples:
            raise UserError(f"temperature has no meaning for {name}; leave it out, or sample with topk:K or topp:P.")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UserError(f"max_tokens must be at least 1, not {self.max_tokens}.")
        if self.rank is not None and self.rank not in RANKERS:
            raise UserError(f"There is no ranker {self.rank}; {suggestion(self.rank, RANKERS)}")
        if not SEED.holds(self.seed):
            raise UserError(f"seed must be {SEED.wording}, not {self.seed}.")

    @property
    def ranker(self) -> str:
        return self.rank or ("likelihood" if self.best_of > 1 else "logprob")
