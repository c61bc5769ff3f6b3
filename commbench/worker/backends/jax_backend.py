"""XLA's collectives on the CPU, through JAX: one device per process, over Gloo's transport."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jaxlib._jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.utils.dlpack import from_dlpack

from commbench.host.topology import INTERFACE_VARIABLE
from commbench.worker.backends.backend import Handle, Operation, Pending, PreparedCall, ProcessGroup
from commbench.worker.backends.torch_backend import TorchBackend

AXIS = "ranks"


class JaxBackend(TorchBackend):
    """XLA has no barrier, so this inherits torch's."""

    def __init__(
        self, rank: int, size: int, rank_0: str, loopback_only: bool, share: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = share(probe.getsockname()[1])[0]
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_num_cpu_devices", 1)
        # JAX has no setting for the interface, and would use the one that the host name resolves
        # to.
        interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0] or None
        transport = jaxlib._jax.make_gloo_tcp_collectives
        jaxlib._jax.make_gloo_tcp_collectives = partial(transport, interface=interface)
        jax.distributed.initialize(
            f"[{rank_0}]:{port}" if ":" in rank_0 else f"{rank_0}:{port}",
            size,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}" if loopback_only else None,
        )

    def versions(self) -> dict[str, str]:
        return {"jax": jax.__version__}

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        raise NotImplementedError("the planner refuses groups")

    def call(self, operation: Operation, group: ProcessGroup) -> PreparedCall:
        shape = (group.size * len(operation.source),)
        dtype = str(operation.source.dtype).removeprefix("torch.")
        compiled = _compiled(operation.collective.xla[operation.op], shape, dtype)
        arrays: dict[str, Any] = {}

        def load() -> None:
            own = jax.dlpack.from_dlpack(operation.source.clone())
            arrays["source"] = jax.make_array_from_single_device_arrays(shape, _sharding(), [own])

        def start() -> Handle:
            arrays["result"] = compiled(arrays["source"])
            return Pending(arrays["result"].block_until_ready)

        def fetch() -> None:
            operation.result.copy_(from_dlpack(arrays.pop("result").addressable_data(0)))

        return PreparedCall.awaiting(start, load=load, fetch=fetch)


@cache
def _sharding() -> NamedSharding:
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))


@cache
def _compiled(function: str, shape: tuple[int], dtype: str) -> Any:
    """Ahead of time, so that no timed call compiles."""
    sharding = _sharding()
    size = sharding.mesh.size
    keywords: dict[str, dict[str, Any]] = {
        "all_gather": {"tiled": True},
        "psum_scatter": {"tiled": True},
        "all_to_all": {"split_axis": 0, "concat_axis": 0, "tiled": True},
        "ppermute": {"perm": [(rank, (rank + 1) % size) for rank in range(size)]},
    }
    on_each = jax.shard_map(
        lambda own: getattr(lax, function)(own, AXIS, **keywords.get(function, {})),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
        check_vma=False,
    )
    return jax.jit(on_each).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)).compile()
