"""The hosts of one job. Every host must call these functions in the same order."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's value, in host order. Values travel as JSON, so tuples come back as lists."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    room = 1 << int(sizes.max()).bit_length()  # few sizes, so few compilations
    parts = multihost_utils.process_allgather(np.pad(data, (0, room - len(data))))
    return [json.loads(part[:size].tobytes()) for part, size in zip(parts, sizes, strict=True)]
