"""The decode loop, over slots that each hold one prompt at its own step, so that finished ones can be refilled."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxdialog.decoding.search import Controls, Hypotheses, Strategy
from jaxdialog.types import Params, Prompt


class Program(NamedTuple):
    """What a compiled loop depends on, beside the shape of its slots."""

    model: nn.Module
    strategy: Strategy
    reply_length: int


class Slots(NamedTuple):
    shared: Any  # [B, ...], read-only: the model's view of the context
    state: Any  # [B, N, ...]: the model's view of each reply so far
    live: Hypotheses
    finished: Hypotheses
    clock: Int[Array, "B"]
    seeds: UInt32[Array, "B 2"]  # the user's seed and the example's number
    is_busy: Bool[Array, "B"]


def _start(program: Program, params: Params, prompt: Prompt, seeds: Array, marker: Array) -> Slots:
    model, strategy, reply_length = program
    count = len(prompt.lengths)
    shared, state = model.apply({"params": params}, prompt, strategy.width, reply_length, method="prefill")

    def empty(log_prob: Float[Array, "N"]) -> Hypotheses:
        return Hypotheses(jnp.full((count, len(log_prob), reply_length), marker), jnp.tile(log_prob, (count, 1)))

    live, finished = empty(strategy.start()), empty(jnp.full(strategy.results, -jnp.inf, jnp.float32))
    return Slots(shared, state, live, finished, jnp.zeros(count, jnp.int32), seeds, jnp.ones(count, bool))


@functools.partial(jax.jit, static_argnames=("program", "count", "context_length"))
def empty_slots(program: Program, params: Params, count: int, context_length: int) -> Slots:
    prompt = Prompt(jnp.zeros((count, context_length), jnp.int32), jnp.zeros(count, jnp.int32))
    start = functools.partial(_start, program)
    shapes = jax.eval_shape(start, params, prompt, jnp.zeros((count, 2), jnp.uint32), jnp.int32(0))
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


@functools.partial(jax.jit, static_argnames="program", donate_argnames="slots")
def admit(
    program: Program, params: Params, slots: Slots, places: Int[Array, "G"], prompt: Prompt, seeds: Array, marker: Array
) -> Slots:
    """Prefills prompts into these slots; a place past the last is dropped. Prompts may be shorter than the slots."""

    def write(old: Array, new: Array) -> Array:
        return old.at[(places, *(slice(size) for size in new.shape[1:]))].set(new, mode="drop")

    return jax.tree.map(write, slots, _start(program, params, prompt, seeds, marker))


@functools.partial(jax.jit, static_argnames="program", donate_argnames="slots")
def run(program: Program, params: Params, slots: Slots, controls: Controls, until_free: Int[Array, ""]) -> Slots:
    """Decodes until this many slots are free."""
    model, strategy, _ = program
    keys = jax.vmap(lambda seeds: jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]))(slots.seeds)
    rows = jnp.arange(len(slots.clock))

    def step(now: Slots) -> Slots:
        # At step 0 this reads a filler: the marker that closes the context.
        previous = now.live.tokens[rows, :, jnp.maximum(now.clock - 1, 0)]
        logits, state = model.apply({"params": params}, slots.shared, now.state, previous, now.clock, method="step")
        log_probs = _allowed(jax.nn.log_softmax(logits), now.live, controls)
        live = now.live.keep(now.is_busy[:, None])
        live, finished, parents = strategy.advance(live, now.finished, log_probs, now.clock, keys, controls)
        if parents is not None:
            state = jax.tree.map(lambda leaf: leaf[rows[:, None], parents], state)
        is_busy = (live.log_prob > -jnp.inf).any(axis=1)
        return Slots(None, state, live, finished, now.clock + is_busy, now.seeds, is_busy)

    end = jax.lax.while_loop(lambda now: jnp.sum(~now.is_busy) < until_free, step, slots._replace(shared=None))
    return end._replace(shared=slots.shared)


def _allowed(log_probs: Float[Array, "B N V"], live: Hypotheses, controls: Controls) -> Float[Array, "B N V"]:
    """Forbids tokens without renormalising, so scores stay the model's own."""
    is_empty = controls.is_blank[live.tokens].all(axis=-1, keepdims=True)
    is_marker = jnp.arange(log_probs.shape[-1]) == controls.marker
    return jnp.where(controls.is_banned | (is_empty & is_marker), -jnp.inf, log_probs)
