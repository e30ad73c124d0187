"""How to decode, as users say it. Nothing here needs JAX."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from jaxdialog.config import SEED, Rule
from jaxdialog.decoding.ranking import RANKERS
from jaxdialog.errors import UserError, suggestion

MAX_HYPOTHESES = 1024
MMI_SAMPLES = 50  # the paper's number of candidates
_GRAMMAR = re.compile(r"greedy|beam:(?P<beam>\d+)|topk:(?P<k>\d+)(,topp:(?P<kp>[^,]+))?|topp:(?P<p>[^,]+)")


@dataclass(frozen=True)
class Decoder:
    """`greedy`, `beam:N`, `topk:K`, `topp:P` or `topk:K,topp:P`. All but the first may end in `+mmi`."""

    name: str
    beam: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    mmi: bool = False

    @classmethod
    def parse(cls, name: str) -> "Decoder":
        match = _GRAMMAR.fullmatch(name.removesuffix("+mmi"))
        if not match or name == "greedy+mmi":
            raise UserError(
                f"There is no decoder {name!r}; "
                "write greedy, beam:5, topk:20, topp:0.9, topk:20,topp:0.9 or beam:50+mmi."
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
        return cls(name, beam, top_k, top_p, name.endswith("+mmi"))

    @property
    def samples(self) -> bool:
        return self.top_k is not None or self.top_p is not None


def _between(low: float, high: float, what: str) -> Rule:
    return Rule(lambda value: low <= value <= high, f"{what} from {low:,} to {high:,}")


_RULES: dict[str, tuple[Any, Rule]] = {
    "best_of": (Integral, _between(1, MAX_HYPOTHESES, "a whole number")),
    "max_tokens": (Integral, _between(1, 100_000, "a whole number")),
    "min_tokens": (Integral, _between(0, 100_000, "a whole number")),
    "no_repeat_ngram": (Integral, _between(0, 100, "a whole number")),
    "seed": (Integral, SEED),
    "temperature": (Real, _between(0, 100, "a number")),
    "length_penalty": (Real, _between(-5, 5, "a number")),
    "repetition_penalty": (Real, _between(1, 1000, "a number")),
    "blocked_words": (tuple, Rule(lambda _: True, "a tuple of words")),
    "backward_model": (str, Rule(bool, "the name of a run folder")),
}


@dataclass(frozen=True)
class Options:
    """An option that its decoder cannot honour is refused. Any decoder takes a seed."""

    decoder: Decoder
    best_of: int = 1  # under MMI, 1 stands for the whole beam, or MMI_SAMPLES
    rank: str | None = None  # None: Eq. 5 among several candidates, else the summed log-probability
    max_tokens: int | None = None  # None: the run's data.max_reply
    temperature: float = 1.0
    seed: int = 0
    min_tokens: int = 0
    length_penalty: float = 0.0  # scores are divided by the length to this power
    repetition_penalty: float = 1.0  # divides the probability of a token that the reply already has
    no_repeat_ngram: int = 0
    blocked_words: tuple[str, ...] = ()
    backward_model: str | None = None  # a run, for MMI; None: the model's own backward half

    def __post_init__(self) -> None:
        for option, (kind, rule) in _RULES.items():
            value = getattr(self, option)
            is_unset = value is None and option in ("max_tokens", "backward_model")
            if not is_unset and not (isinstance(value, kind) and rule.holds(value)):
                raise UserError(f"{option} must be {rule.wording}, not {value!r}.")
        if not all(isinstance(word, str) and word.strip() == word != "" for word in self.blocked_words):
            raise UserError("blocked_words must be words or phrases, none empty and none with spaces around it.")
        name = self.decoder.name
        most = MAX_HYPOTHESES if self.decoder.samples else self.decoder.beam or 1
        if self.best_of > most:
            raise UserError(
                f"best_of is {self.best_of}, but {name} gives at most {most}; "
                "lower it, widen the beam, or sample with topk:K."
            )
        if self.temperature != 1 and not self.decoder.samples:
            raise UserError(f"temperature has no meaning for {name}; leave it out, or sample with topk:K or topp:P.")
        if self.rank not in (None, *RANKERS):
            raise UserError(f"There is no ranker {self.rank}; {suggestion(str(self.rank), RANKERS)}")
        if self.decoder.mmi and self.rank not in (None, "mmi"):
            raise UserError(f"{name} ranks by MMI, but rank is {self.rank}; leave out one of the two.")
        if self.length_penalty and (self.ranker != "logprob" or not (self.decoder.beam or self.best_of > 1)):
            raise UserError(
                "length_penalty needs a beam, or best_of above 1, and has no part in rank=likelihood or rank=mmi."
            )
        if self.ranker == "mmi" and self.best_of == 1:
            object.__setattr__(self, "best_of", MMI_SAMPLES if self.decoder.samples else most)

    @property
    def ranker(self) -> str:
        if self.decoder.mmi:
            return "mmi"
        return self.rank or ("likelihood" if self.best_of > 1 and not self.length_penalty else "logprob")

    @property
    def repetition_cost(self) -> float:
        return math.log(self.repetition_penalty)

    @property
    def streams(self) -> bool:
        """With several hypotheses, no token is certain until the end."""
        return not self.decoder.beam and self.best_of == 1
