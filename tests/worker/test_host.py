from collections import namedtuple

import psutil
import pytest

from commbench.host.cores import core_share
from commbench.host.gpus import Gpu, cores_near
from commbench.host.topology import local_placements
from commbench.worker.device import cgroup_free_bytes
from commbench.worker.interference import InterferenceMeter, Usage, busy_shares


def test_ranks_get_cores_of_their_own_or_none():
    def shares(cores, ranks, threads=1):
        placements = local_placements("host", "lo", ranks, cores, ())
        return [list(core_share(cores, one.core_index, ranks, threads)) for one in placements]

    assert shares([4, 5, 6, 7, 9], 2) == [[4, 5], [6, 7]]
    assert shares([0, 1], 3) == [[], [], []]
    assert shares([0, 1], 2, threads=2) == [[], []]


def test_a_limit_on_a_parent_cgroup_counts_and_page_cache_is_free(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    for folder, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.current").write_text("700")
        (tmp_path / folder / "memory.stat").write_text("anon 500\ninactive_file 200\n")
    assert list(cgroup_free_bytes(tmp_path / "cgroup", tmp_path)) == [500]


def test_steal_is_a_share_of_the_time_since_the_start(monkeypatch):
    times = namedtuple("times", "user idle steal")
    readings = iter([times(50, 50, 9), times(50.1, 50, 9.1), times(52, 51, 10)])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu=False: [] if percpu else next(readings))
    meter = InterferenceMeter()
    assert (meter.steal_share(), meter.steal_share()) == (None, 0.25)


def usage(cores, all_s, own_s, waiting_s, kernel="a", elapsed_s=10):
    return Usage(kernel, cores, elapsed_s, all_s, own_s, waiting_s)


@pytest.mark.parametrize(
    ("usages", "shares"),
    [
        # Another process takes half of rank 1's core.
        ([usage([0], 6, 6, 1), usage([1], 10, 5, 5)], (0, 0.5)),
        # Ranks that share a core wait only for each other.
        ([usage([0], 10, 5, 5), usage([0], 10, 5, 5)], (0, 0)),
        # The same numbers on two machines mean a neighbor on each.
        ([usage([0], 10, 5, 5), usage([0], 10, 5, 5, kernel="b")], (0.5, 0.5)),
        # The other process has a core to itself.
        ([usage([0, 1], 20, 10, 0)], (0,)),
        ([usage([0], 0.1, 0.05, 0.05, elapsed_s=0.1)], None),
        ([usage([0], 10, 5, 5), None], None),
    ],
)
def test_only_time_that_other_processes_took_from_a_rank_counts(usages, shares):
    assert busy_shares(usages) == shares


def test_ranks_share_the_cores_of_their_gpus_numa_node(tmp_path):
    gpus = []
    for index, listed in enumerate(("4-5,12-13", "4-5,12-13", "0-3", "20")):
        (tmp_path / f"0000:{index}a:00.0").mkdir()
        (tmp_path / f"0000:{index}a:00.0" / "local_cpulist").write_text(listed + "\n")
        gpus.append(Gpu(str(index), cores_near(f"0000:{index}A:00.0", tmp_path)))
    placements = local_placements("host", "lo", 4, range(1, 16), gpus)
    assert [(one.cores, one.core_index, one.ranks_on_cores) for one in placements] == [
        ((4, 5, 12, 13), 0, 2),
        ((4, 5, 12, 13), 1, 2),
        ((1, 2, 3), 0, 1),
        (tuple(range(1, 16)), 0, 1),
    ]
