"""What the loop and its strategies exchange."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, UInt32


class Hypotheses(NamedTuple):
    tokens: Int[Array, "B N R"]  # end markers fill the rest
    log_prob: Float[Array, "B N"]  # minus infinity marks an unused place

    def take(self, indices: Int[Array, "B M"]) -> "Hypotheses":
        rows = jnp.arange(len(indices))[:, None]
        return Hypotheses(self.tokens[rows, indices], self.log_prob[rows, indices])

    def extend(self, tokens: Int[Array, "B N"], log_prob: Float[Array, "B N"], clock: Int[Array, "B"]) -> "Hypotheses":
        at_clock = jnp.arange(self.tokens.shape[-1]) == clock[:, None, None]
        return Hypotheses(jnp.where(at_clock, tokens[..., None], self.tokens), log_prob)

    def keep(self, where: Bool[Array, "B N"]) -> "Hypotheses":
        return Hypotheses(self.tokens, jnp.where(where, self.log_prob, -jnp.inf))


class Settings(NamedTuple):
    """Each prompt's own, and read at run time: prompts that differ in these share a batch and compile nothing."""

    seed: UInt32[Array, "B"]
    example: UInt32[Array, "B"]
    max_tokens: Int[Array, "B"]
    min_tokens: Int[Array, "B"]
    no_repeat_ngram: Int[Array, "B"]
    top_k: Int[Array, "B"]
    temperature: Float[Array, "B"]
    top_p: Float[Array, "B"]
    length_penalty: Float[Array, "B"]
    repetition_cost: Float[Array, "B"]

    def keys(self) -> Key[Array, "B"]:
        return jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(self.seed), self.example)


class Vocabulary(NamedTuple):
    marker: Int[Array, ""]
    is_banned: Bool[Array, "V"]  # ids that stand for no text
    is_blank: Bool[Array, "V"]  # a reply cannot end while it holds only these
    word_transitions: Int[Array, "S V"] | None  # see blocklist.py


class Step(NamedTuple):
    clock: Int[Array, "B"]
    keys: Key[Array, "B"]
    numbers: Int[Array, "B N"]  # which of a prompt's samples each live hypothesis is
    settings: Settings
    vocabulary: Vocabulary

    def ends(self, tokens: Int[Array, "B N"]) -> Bool[Array, "B N"]:
        return (tokens == self.vocabulary.marker) | (self.clock + 1 >= self.settings.max_tokens)[:, None]


class Strategy(Protocol):
    """A frozen value, which is part of the compiled loop's key."""

    @property
    def width(self) -> int:
        """Live hypotheses for each prompt, at the start."""

    @property
    def can_narrow(self) -> bool:
        """Whether a finished hypothesis's place is of no more use, so that the loop may drop it."""

    @property
    def results(self) -> int:
        """Finished hypotheses kept for each prompt."""

    def start(self) -> Float[np.ndarray, "N"]:
        """The log-probabilities with which the live hypotheses begin."""

    def advance(
        self,
        live: Hypotheses,
        finished: Hypotheses,
        log_probs: Float[Array, "B N V"],
        step: Step,
    ) -> tuple[Hypotheses, Hypotheses, Int[Array, "B N"] | None]:
        """The live and finished hypotheses one token later, and each live one's parent if they were reordered."""
