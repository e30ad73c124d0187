"""Beam search on summed log-probabilities."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from jaxdialog.decoding.search import Controls, Hypotheses


@dataclass(frozen=True)
class Beam:
    width: int
    results: int = 1

    def start(self) -> Float[Array, "N"]:
        return jnp.where(jnp.arange(self.width) == 0, 0.0, -jnp.inf)  # equal beams would pick equal tokens

    def advance(
        self,
        live: Hypotheses,
        finished: Hypotheses,
        log_probs: Float[Array, "B N V"],
        clock: Int[Array, "B"],
        keys: Key[Array, "B"],
        controls: Controls,
    ) -> tuple[Hypotheses, Hypotheses, Int[Array, "B N"]]:
        prompts, width, vocab = log_probs.shape
        # At most one continuation of each hypothesis ends, so twice the width always refills the beam.
        totals, choices = jax.lax.top_k((live.log_prob[..., None] + log_probs).reshape(prompts, -1), 2 * width)
        parents, tokens = jnp.divmod(choices, vocab)
        candidates = live.take(parents).extend(tokens, totals, clock)
        ends = controls.ends(tokens, clock)

        ended = candidates.keep(ends & (jnp.arange(2 * width) < width))  # the spares may not finish
        finished = Hypotheses(*(jnp.concatenate(pair, axis=1) for pair in zip(finished, ended, strict=True)))
        finished = finished.take(jax.lax.top_k(finished.log_prob, self.results)[1])

        # A log-probability only falls, so a hypothesis that is behind the last result can never replace it.
        going = candidates.keep(~ends & (totals > finished.log_prob[:, -1:]))
        best = jax.lax.top_k(going.log_prob, width)[1]
        return going.take(best), finished, jnp.take_along_axis(parents, best, axis=1)
