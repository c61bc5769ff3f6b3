"""The collectives. Each row becomes a command."""

from commbench.core.collective import Collective


def _other_ranks_share(ranks: int) -> float:
    return (ranks - 1) / ranks


_ROWS = (
    Collective(
        "allreduce",
        "Time all-reduce: every rank gets the reduction of all ranks' buffers.",
        lambda ranks: 2 * (ranks - 1) / ranks,
        aliases=("all_reduce", "all-reduce"),
        reduces=True,
        has_ring=True,
        is_ring_on_gloo=True,
        torch=("all_reduce",),
        mpi="Allreduce",
        xla={"sum": "psum", "min": "pmin", "max": "pmax", "avg": "pmean"},
        nccl_tests="all_reduce",
    ),
    Collective(
        "broadcast",
        "Time broadcast: every rank gets the root's buffer.",
        lambda ranks: 1.0,
        aliases=("bcast",),
        rooted=True,
        single_buffer=True,
        has_ring=True,
        torch=("broadcast",),
        mpi="Bcast",
        nccl_tests="broadcast",
    ),
    Collective(
        "allgather",
        "Time all-gather: every rank gets all ranks' shards. Sizes are of the output.",
        _other_ranks_share,
        aliases=("all_gather", "all-gather"),
        sharded=True,
        second_buffer="part",
        has_ring=True,
        is_ring_on_gloo=True,
        torch=("all_gather_single", "all_gather_into_tensor"),
        mpi="Allgather",
        xla={None: "all_gather"},
        nccl_tests="all_gather",
    ),
    Collective(
        "reduce-scatter",
        "Time reduce-scatter: each rank gets its shard of the reduction. Sizes are of the input.",
        _other_ranks_share,
        aliases=("reducescatter",),
        reduces=True,
        sharded=True,
        second_buffer="part",
        has_ring=True,
        is_ring_on_gloo=True,
        torch=("reduce_scatter_single", "reduce_scatter_tensor"),
        mpi="Reduce_scatter_block",
        xla={"sum": "psum_scatter"},
        nccl_tests="reduce_scatter",
    ),
    Collective(
        "reduce",
        "Time reduce: the root gets the reduction of all ranks' buffers.",
        lambda ranks: 1.0,
        reduces=True,
        rooted=True,
        torch=("reduce",),
        mpi="Reduce",
        nccl_tests="reduce",
    ),
    Collective(
        "alltoall",
        "Time all-to-all: every rank sends a shard of its buffer to each rank. Sizes are per rank.",
        _other_ranks_share,
        aliases=("all_to_all", "all-to-all"),
        sharded=True,
        second_buffer="full",
        torch=("all_to_all_single",),
        mpi="Alltoall",
        xla={None: "all_to_all"},
        nccl_tests="alltoall",
    ),
    Collective(
        "sendrecv",
        "Time send and receive: every rank sends its buffer to the next rank in a ring.",
        lambda ranks: 1.0,
        aliases=("send_recv", "send-recv"),
        second_buffer="full",
        point_to_point=True,
        is_ring_on_gloo=True,
        mpi="Sendrecv",
        xla={None: "ppermute"},
        nccl_tests="sendrecv",
    ),
    Collective("gather", "", _other_ranks_share, rooted=True, sharded=True, nccl_tests="gather"),
    Collective("scatter", "", _other_ranks_share, rooted=True, sharded=True, nccl_tests="scatter"),
)
COLLECTIVES = {row.name: row for row in _ROWS}
# Each has a program with this name followed by _perf.
NCCL_TESTS_NAMES = {row.name: row.nccl_tests for row in _ROWS if row.nccl_tests}
