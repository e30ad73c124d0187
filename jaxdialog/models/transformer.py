"""The Transformer language model (Eq. 1). Training, prefill and decoding run the same blocks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from jaxdialog.config import LossConfig
from jaxdialog.models import attention
from jaxdialog.models.attention import KeysValues
from jaxdialog.models.layers import Dense, dropout, layer_norm, normal_init
from jaxdialog.models.loss import cross_entropy, joint_loss
from jaxdialog.models.products import matmul
from jaxdialog.runtime import on_cpu
from jaxdialog.sharding import keep_rows_split
from jaxdialog.types import LossSums, PackedBatch, Prompt

Attend = Callable[..., tuple[Array, Any]]  # (queries, keys, values) -> attended values, and what to cache


class Context(NamedTuple):
    """What all hypotheses of a prompt share."""

    layers: list[KeysValues]
    lengths: Int[Array, "B"]


class Block(nn.Module):
    heads: int
    ffn_width: int
    pre_norm: bool
    dtype: jnp.dtype

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], attend: Attend, drop: Callable[[Array, int], Array]
    ) -> tuple[Float[Array, "B T D"], Any]:
        dense = functools.partial(Dense, dtype=self.dtype)
        width = x.shape[-1]

        norm = layer_norm("attention_norm")
        qkv = dense(3 * width, name="qkv")(norm(x) if self.pre_norm else x)
        attended, cache = attend(*(part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(qkv, 3, axis=-1)))
        x = x + drop(dense(width, name="attention_out")(attended.reshape(x.shape)), 0)
        x = x if self.pre_norm else norm(x)

        norm = layer_norm("ffn_norm")
        inner = jax.nn.gelu(dense(self.ffn_width, name="ffn_in")(norm(x) if self.pre_norm else x))
        x = x + drop(dense(width, name="ffn_out")(inner), 1)
        return keep_rows_split(x if self.pre_norm else norm(x)), cache


class TransformerLM(nn.Module):
    vocab_size: int
    layers: int
    width: int
    heads: int
    ffn_width: int
    positions: int
    norm: str
    dropout: float
    dtype: jnp.dtype

    def setup(self) -> None:
        self.token_table = self.param("token_table", normal_init, (self.vocab_size, self.width))
        self.position_table = self.param("position_table", normal_init, (self.positions, self.width))
        self.block = [Block(self.heads, self.ffn_width, self.norm == "pre", self.dtype) for _ in range(self.layers)]
        self.outer_norm = layer_norm()  # after the last block with pre-norm, before the first with post-norm

    def build(self) -> None:
        """Touches every parameter, so that `init` needs no data."""
        ids, mask = jnp.zeros((1, 2), jnp.int32), jnp.ones((1, 2), bool)
        self(PackedBatch(ids, ids, ids, ids, mask, mask))

    def __call__(self, batch: PackedBatch) -> Float[Array, "B T V"]:
        """All logits, without dropout. Training never needs them; see `loss`."""
        return self._logits(self._read(batch, None))

    def loss(
        self, batch: PackedBatch, loss: LossConfig, keys: Key[Array, "B"] | None = None, step: ArrayLike = 0
    ) -> LossSums:
        """Dropout is on if there are keys."""
        return joint_loss(self._read(batch, keys), self.token_table, batch, loss, self.dtype)

    def score(self, batch: PackedBatch) -> Float[Array, "B"]:
        """The log-probability of each row's replies."""
        weights = batch.is_reply.astype(jnp.float32)
        _, nll = cross_entropy(self._read(batch, None), self.token_table, batch.targets, weights, 0.0, self.dtype)
        return -nll.sum(axis=1)

    def prefill(
        self, prompt: Prompt, hypotheses: int, reply_length: int, keys: Key[Array, "B"]
    ) -> tuple[Context, list[KeysValues]]:
        """The context's keys and values, once for each prompt, and an empty reply cache for each hypothesis."""
        # A CPU would convert a whole bfloat16 cache to float32 and back at every write.
        cache_dtype = jnp.dtype(jnp.float32) if on_cpu() else self.dtype
        segments = jnp.ones_like(prompt.tokens)  # padding comes last, so causality hides it

        def attend(layer: int, queries: Array, keys: Array, values: Array) -> tuple[Array, KeysValues]:
            attended = attention.causal_attention(queries, keys, values, segments, self.dtype)
            return attended, attention.context_cache(keys, values, cache_dtype)

        positions = jnp.minimum(jnp.arange(prompt.tokens.shape[1]), prompt.lengths[:, None])
        _, layers = self._hidden(prompt.tokens, positions, attend)
        empty = jnp.zeros((len(segments), hypotheses, self.heads, reply_length, self.width // self.heads), cache_dtype)
        return Context(layers, prompt.lengths), [KeysValues(empty, empty)] * self.layers

    def step(
        self, shared: Context, state: list[KeysValues], tokens: Int[Array, "B N"], clock: Int[Array, "B"]
    ) -> tuple[Float[Array, "B N V"], list[KeysValues]]:
        """Reads one more token for each hypothesis. `clock` counts those that a prompt's hypotheses have read."""
        in_context = jnp.arange(shared.layers[0].values.shape[-2]) < shared.lengths[:, None]
        in_reply = jnp.arange(state[0].values.shape[-2]) <= clock[:, None]

        def attend(layer: int, queries: Array, keys: Array, values: Array) -> tuple[Array, KeysValues]:
            reply = attention.extend_reply_cache(state[layer], keys, values, clock)
            return attention.cached_attention(queries, shared.layers[layer], in_context, reply, in_reply), reply

        hidden, state = self._hidden(tokens, (shared.lengths + clock)[:, None], attend)
        return self._logits(hidden), state

    def _read(self, batch: PackedBatch, keys: Key[Array, "B"] | None) -> Float[Array, "B T D"]:
        def attend(layer: int, queries: Array, keys: Array, values: Array) -> tuple[Array, None]:
            return attention.causal_attention(queries, keys, values, batch.segments, self.dtype), None

        return self._hidden(batch.inputs, batch.positions, attend, keys)[0]

    def _hidden(
        self, tokens: Int[Array, "B T"], positions: Array, attend: Attend, keys: Key[Array, "B"] | None = None
    ) -> tuple[Float[Array, "B T D"], list[Any]]:
        def drop(first_site: int, x: Array, site: int) -> Array:
            return dropout(x, self.dropout, keys, first_site + site)

        x = keep_rows_split(self.token_table[tokens].astype(jnp.float32) + self.position_table[positions])
        x = drop(0, self.outer_norm(x) if self.norm == "post" else x, 0)
        caches = []
        for layer, block in enumerate(self.block):  # unrolled: `scan` is slower
            x, cache = block(x, functools.partial(attend, layer), functools.partial(drop, 1 + 2 * layer))
            caches.append(cache)
        return self.outer_norm(x) if self.norm == "pre" else x, caches

    def _logits(self, hidden: Float[Array, "B T D"]) -> Float[Array, "B T V"]:
        return matmul(hidden.reshape(-1, self.width), self.token_table, self.dtype, True).reshape(*hidden.shape[:2], -1)
