"""Beam search on summed log-probabilities, divided by a power of the length if there is a length penalty."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdialog.decoding.search import Hypotheses, Step


@dataclass(frozen=True)
class Beam:
    width: int
    results: int = 1
    can_narrow = False

    def start(self) -> Float[np.ndarray, "N"]:
        return np.where(np.arange(self.width) == 0, np.float32(0), -np.inf)  # equal beams would pick equal tokens

    def advance(
        self,
        live: Hypotheses,
        finished: Hypotheses,
        log_probs: Float[Array, "B N V"],
        step: Step,
    ) -> tuple[Hypotheses, Hypotheses, Int[Array, "B N"]]:
        prompts, width, vocab = log_probs.shape
        # At most one continuation of each hypothesis ends, so twice the width always refills the beam.
        totals, choices = jax.lax.top_k((live.log_prob[..., None] + log_probs).reshape(prompts, -1), 2 * width)
        parents, tokens = jnp.divmod(choices, vocab)
        candidates = live.take(parents).extend(tokens, totals, step.clock)
        ends = step.ends(tokens)

        ended = candidates.keep(ends & (jnp.arange(2 * width) < width))  # the spares may not finish
        finished = Hypotheses(*(jnp.concatenate(pair, axis=1) for pair in zip(finished, ended, strict=True)))
        limit, penalty = step.settings.max_tokens[:, None], step.settings.length_penalty[:, None]
        lengths = jnp.minimum(jnp.sum(finished.tokens != step.vocabulary.marker, axis=-1) + 1, limit)
        scores, kept = jax.lax.top_k(finished.log_prob / lengths**penalty, self.results)
        finished = finished.take(kept)

        # A log-probability only falls, so a hypothesis goes on only if its most favourable length could still win.
        best_possible = totals / jnp.maximum((step.clock[:, None] + 2) ** penalty, limit**penalty)
        going = candidates.keep(~ends & (best_possible > scores[:, -1:]))
        best = jax.lax.top_k(going.log_prob, width)[1]
        return going.take(best), finished, jnp.take_along_axis(parents, best, axis=1)
