"""Greedy, top-k and top-p decoding. Top-p is exact, and never sorts the vocabulary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from jaxdialog.decoding.search import Controls, Hypotheses

BLOCK = 256


@dataclass(frozen=True)
class Sample:
    width: int = 1
    top_k: int | None = None  # 1 is greedy

    @property
    def results(self) -> int:
        return self.width

    def start(self) -> Float[Array, "N"]:
        return jnp.zeros(self.width)

    def advance(
        self,
        live: Hypotheses,
        finished: Hypotheses,
        log_probs: Float[Array, "B N V"],
        clock: Int[Array, "B"],
        keys: Key[Array, "B"],
        controls: Controls,
    ) -> tuple[Hypotheses, Hypotheses, None]:
        def hypothesis_keys(key: Array, step: Array) -> Array:
            return jax.vmap(lambda n: jax.random.fold_in(jax.random.fold_in(key, n), step))(jnp.arange(self.width))

        flat = log_probs.reshape(-1, log_probs.shape[-1])
        tokens = self.choose(flat, jax.vmap(hypothesis_keys)(keys, clock).ravel(), controls.temperature, controls.top_p)
        tokens = tokens.reshape(live.log_prob.shape)
        totals = live.log_prob + jnp.take_along_axis(log_probs, tokens[..., None], axis=-1)[..., 0]
        live = live.extend(tokens, totals, clock)
        ends = controls.ends(tokens, clock) & (totals > -jnp.inf)
        finished = Hypotheses(
            jnp.where(ends[..., None], live.tokens, finished.tokens), jnp.where(ends, totals, finished.log_prob)
        )
        return live.keep(~ends), finished, None

    def choose(
        self, log_probs: Float[Array, "M V"], keys: Key[Array, "M"], temperature: Array, top_p: Array
    ) -> Int[Array, "M"]:
        """Temperature, then top-k, then top-p. Among equal probabilities the lower id comes first."""
        ids = None
        if self.top_k is not None and self.top_k < log_probs.shape[-1]:
            log_probs, ids = jax.lax.top_k(log_probs, self.top_k)
            if self.top_k == 1:
                return ids[:, 0]
        weights = jnp.exp((log_probs - log_probs.max(axis=-1, keepdims=True)) / temperature)
        chosen = jax.vmap(_draw_from_nucleus, in_axes=(0, 0, None))(weights, keys, top_p)
        return chosen if ids is None else jnp.take_along_axis(ids, chosen[:, None], axis=-1)[:, 0]


def _draw_from_nucleus(weights: Float[Array, "V"], key: Key[Array, ""], top_p: Array) -> Int[Array, ""]:
    """Rejection sampling. A token is in the nucleus if those ranked above it hold less than p of the mass.

    If it is not, the whole nucleus ranks above it, so the next draw is among those alone: even a tiny p takes
    only about log V draws. A draw picks a block and then a token in it, which needs few random numbers.
    """
    size = min(BLOCK, len(weights))
    blocks = jnp.pad(weights, (0, -len(weights) % size)).reshape(-1, size)
    ids = jnp.arange(blocks.size).reshape(blocks.shape)
    masses = blocks.sum(axis=-1)
    limit = top_p * masses.sum()

    def above(token: Array, weights: Array, ids: Array) -> Array:
        bar = jnp.where(token < 0, 0, blocks.ravel()[token])  # before the first draw, everything
        return jnp.where((weights > bar) | ((weights == bar) & (ids < token)), weights, 0)

    def draw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, rejected, masses = carry
        key, block_key, token_key = jax.random.split(key, 3)
        block = jax.random.categorical(block_key, jnp.log(masses))
        token = block * size + jax.random.categorical(token_key, jnp.log(above(rejected, blocks[block], ids[block])))
        return key, token, above(token, blocks, ids).sum(axis=-1)

    def is_rejected(carry: tuple[Array, Array, Array]) -> Array:
        _, token, masses = carry
        return (token < 0) | ((masses.sum() >= limit) & (masses.sum() > 0))

    return jax.lax.while_loop(is_rejected, draw, (key, jnp.array(-1), masses))[1]
