"""What a hypothesis may not say next, and what it pays for repeating itself. Every decoder goes through here."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdialog.decoding.blocklist import BLOCKED
from jaxdialog.decoding.search import Step


def forbid(
    log_probs: Float[Array, "B N V"], tokens: Int[Array, "B N R"], word_state: Int[Array, "B N"], step: Step
) -> Float[Array, "B N V"]:
    """Nothing is renormalised, so scores stay the model's own."""
    vocabulary = step.vocabulary
    too_short = vocabulary.is_blank[tokens].all(axis=-1) | (step.clock < step.settings.min_tokens)[:, None]
    is_forbidden = vocabulary.is_banned | (
        too_short[..., None] & (jnp.arange(log_probs.shape[-1]) == vocabulary.marker)
    )
    if vocabulary.word_transitions is not None:
        is_forbidden |= vocabulary.word_transitions[word_state] == BLOCKED
    return jnp.where(is_forbidden, -jnp.inf, log_probs)


def discourage_repeats(log_probs: Float[Array, "B N V"], tokens: Int[Array, "B N R"], step: Step) -> Array:
    """Subtracts from log-probabilities. Dividing logits would reward a repeat whose logit is negative."""
    is_said = jnp.arange(tokens.shape[-1]) < step.clock[:, None, None]
    cost = jnp.where(_would_repeat_ngram(tokens, step), jnp.inf, step.settings.repetition_cost[:, None, None])
    rows, hypotheses, _ = jnp.indices(tokens.shape, sparse=True)
    place = rows, hypotheses, tokens
    return log_probs.at[place].min(log_probs[place] - jnp.where(is_said, cost, 0))


def _would_repeat_ngram(tokens: Int[Array, "B N R"], step: Step) -> Bool[Array, "B N R"]:
    """Whether the n - 1 tokens before each place are also the reply's last n - 1."""
    places, size = jnp.arange(tokens.shape[-1]), step.settings.no_repeat_ngram[:, None, None]
    back = places + 1
    before_place = tokens[..., places[:, None] - back]
    before_end = jnp.take_along_axis(tokens, jnp.maximum(step.clock[:, None, None] - back, 0), axis=-1)
    agree = (before_place == before_end[:, :, None]) | (back >= size[..., None])
    return (size > 0) & (places >= size - 1) & agree.all(axis=-1)
