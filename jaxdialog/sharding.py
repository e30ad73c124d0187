"""The device mesh, and where parameters and batches go on it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdialog.errors import UserError

AXES = ("replica", "fsdp")  # rows are split over both, parameters over the second


def make_mesh(fsdp: int = 1, devices: list[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    if len(devices) % fsdp:
        raise UserError(f"train.fsdp is {fsdp}, which does not divide the {len(devices)} devices here; lower it.")
    return jax.make_mesh((len(devices) // fsdp, fsdp), AXES, (AxisType.Auto,) * 2, devices=devices)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def rows_sharding(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, AXES))


def state_shardings(mesh: Mesh, state: Any) -> Any:
    """Each matrix along its largest axis that the mesh divides; vectors are not worth a collective."""
    shards = mesh.shape["fsdp"]

    def sharding(leaf: Any) -> NamedSharding:
        divisible = [axis for axis, size in enumerate(leaf.shape) if size % shards == 0]
        if leaf.ndim < 2 or shards == 1 or not divisible:
            return replicated(mesh)
        axis = max(divisible, key=lambda axis: leaf.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    return jax.tree.map(sharding, state)


def _is_split() -> bool:
    return jax.sharding.get_abstract_mesh().size > 1


def keep_rows_split(x: jax.Array) -> jax.Array:
    """Pins activations to the batch's sharding, so that the compiler gathers weights rather than rows."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec(AXES)) if _is_split() else x


def on_each_device(function: Callable[[Any, Any], tuple[Any, Any]], whole: Any, rows: Any) -> tuple[Any, Any]:
    """Runs `function(whole, rows) -> (sums, rows)` on each device's own rows, and adds the sums up."""
    if not _is_split():
        return function(whole, rows)

    def summed(whole: Any, rows: Any) -> tuple[Any, Any]:
        sums, rows = function(whole, rows)
        return jax.lax.psum(sums, AXES), rows

    specs = (PartitionSpec(), PartitionSpec(AXES))
    return jax.shard_map(summed, in_specs=specs, out_specs=specs, check_vma=False)(whole, rows)
