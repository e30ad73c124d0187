"""Small layers that models share. Activations stay in float32; only products run in a lower precision."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxdialog.models.products import matmul

NORM_EPSILON = 1e-5  # GPT-2's
normal_init = nn.initializers.normal(0.02)


class Dense(nn.Module):
    features: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... F"]:
        kernel = self.param("kernel", normal_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return (matmul(x.reshape(-1, x.shape[-1]), kernel, self.dtype) + bias).reshape(*x.shape[:-1], self.features)


def layer_norm(name: str | None = None) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=NORM_EPSILON, name=name)


def dropout(x: Float[Array, "B ..."], rate: float, keys: Key[Array, "B"] | None, site: int) -> Float[Array, "B ..."]:
    """Each row has its own key, so masks do not depend on how a batch is split over microbatches and devices."""
    if keys is None or rate == 0:
        return x
    size = math.prod(x.shape[1:])
    # Random bits are the cost here, so each 32-bit word serves two elements.
    words = jax.vmap(lambda key: jax.random.bits(jax.random.fold_in(key, site), ((size + 1) // 2,), jnp.uint32))(keys)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(len(x), -1)[:, :size].reshape(x.shape)
    threshold = int(rate * 2**16)
    return jnp.where(draws >= threshold, x / (1 - threshold / 2**16), 0)
