"""Greedy, top-k and top-p decoding. Top-p is exact, and never sorts the vocabulary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxdialog.decoding.search import Hypotheses, Step

BLOCK = 256


@dataclass(frozen=True)
class Sample:
    width: int = 1
    shortlist: int | None = None  # at least any prompt's k; 1 is greedy, and None the whole vocabulary
    can_narrow = True

    @property
    def results(self) -> int:
        return self.width

    def start(self) -> Float[np.ndarray, "N"]:
        return np.zeros(self.width, np.float32)

    def advance(
        self,
        live: Hypotheses,
        finished: Hypotheses,
        log_probs: Float[Array, "B N V"],
        step: Step,
    ) -> tuple[Hypotheses, Hypotheses, None]:
        def hypothesis_keys(key: Array, clock: Array, numbers: Array) -> Array:
            return jax.vmap(lambda n: jax.random.fold_in(jax.random.fold_in(key, n), clock))(numbers)

        settings, keys = step.settings, jax.vmap(hypothesis_keys)(step.keys, step.clock, step.numbers).ravel()
        prompts, width = step.numbers.shape
        truncation = (jnp.repeat(each, width) for each in (settings.temperature, settings.top_k, settings.top_p))
        tokens = self.choose(log_probs.reshape(len(keys), -1), keys, *truncation).reshape(live.log_prob.shape)
        totals = live.log_prob + jnp.take_along_axis(log_probs, tokens[..., None], axis=-1)[..., 0]
        live = live.extend(tokens, totals, step.clock)
        ends = step.ends(tokens) & (totals > -jnp.inf)
        places = jnp.arange(prompts)[:, None], jnp.where(ends, step.numbers, self.results)
        finished = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), finished, live)
        return live.keep(~ends), finished, None

    def choose(
        self,
        log_probs: Float[Array, "M V"],
        keys: Key[Array, "M"],
        temperature: Float[Array, "M"],
        top_k: Int[Array, "M"],
        top_p: Float[Array, "M"],
    ) -> Int[Array, "M"]:
        """Temperature, then top-k, then top-p. Among equal probabilities the lower id comes first."""
        ids = None
        if self.shortlist:
            log_probs, ids = jax.lax.top_k(log_probs, self.shortlist)
            if self.shortlist == 1:
                return ids[:, 0]
            log_probs = jnp.where(jnp.arange(self.shortlist) < top_k[:, None], log_probs, -jnp.inf)
        weights = jnp.exp((log_probs - log_probs.max(axis=-1, keepdims=True)) / temperature[:, None])
        chosen = jax.vmap(_draw_from_nucleus)(weights, keys, top_p)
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
