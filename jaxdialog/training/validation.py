"""Reply likelihood over a split: no dropout, no smoothing, whatever λ is."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax.sharding import Mesh

from jaxdialog import sharding
from jaxdialog.config import LossConfig
from jaxdialog.types import LossSums, PackedBatch, Params


class Likelihood(NamedTuple):
    nll: float  # summed over reply tokens, end markers included
    tokens: int

    @property
    def loss(self) -> float:
        return self.nll / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))


@functools.partial(jax.jit, static_argnames="model")
def _sums(model: nn.Module, params: Params, batch: PackedBatch) -> Any:
    return model.apply({"params": params}, batch, LossConfig(), method="loss")


def measure(model: nn.Module, params: Params, batches: Iterable[PackedBatch], mesh: Mesh) -> Likelihood:
    with jax.set_mesh(mesh):
        placed = (jax.device_put(batch, sharding.rows_sharding(mesh)) for batch in batches)
        sums: list[LossSums] = [jax.device_get(_sums(model, params, batch)) for batch in placed]
    return Likelihood(sum(float(each.nll) for each in sums), sum(int(each.reply_tokens) for each in sums))
