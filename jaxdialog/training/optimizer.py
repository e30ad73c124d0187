"""Adam with decoupled weight decay, and its learning-rate schedules."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdialog.config import OptimizerConfig

NOAM_WARMUP = 10_000
Schedule = Callable[[ArrayLike], jax.Array]


def default_warmup(config: OptimizerConfig, total_steps: int) -> int:
    return min(NOAM_WARMUP, round(config.warmup_share * total_steps))


def noam_peak(width: int) -> float:
    """Where Noam peaks after its full warm-up. Its own formula would peak far too high after a short one."""
    return (width * NOAM_WARMUP) ** -0.5


def make_schedule(config: OptimizerConfig, total_steps: int) -> Schedule:
    """The rate of a step, counted from 1: a linear rise to the peak, then the named decay."""
    assert config.learning_rate is not None and config.warmup_steps is not None
    peak, warmup = config.learning_rate, max(1, config.warmup_steps)

    def schedule(step: ArrayLike) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        spent = jnp.clip((step - warmup) / max(1, total_steps + 1 - warmup), 0, 1)  # 1 just after the last step
        decay = {
            "noam": jnp.sqrt(warmup / step),
            "linear": 1 - spent,
            "cosine": (1 + jnp.cos(jnp.pi * spent)) / 2,
            "constant": jnp.ones_like(step),
        }[config.schedule]
        return peak * jnp.minimum(step / warmup, decay)

    return schedule


def make_optimizer(config: OptimizerConfig, schedule: Schedule) -> optax.GradientTransformation:
    adamw = optax.adamw(
        lambda updates_done: schedule(updates_done + 1),
        b1=config.beta1,
        b2=config.beta2,
        eps=config.epsilon,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),  # not norms or biases
    )
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), adamw)
