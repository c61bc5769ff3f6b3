"""Plans for a launcher's ranks on hosts, and GPUs, that are only described."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.benchmarks.collectives.rank_groups import rank_groups
from commbench.core.errors import UsageError
from commbench.host.gpus import Gpu
from commbench.host.machine import Machine
from commbench.host.topology import Member, Topology, differences
from commbench.planning.planner import make_plan
from commbench.planning.requests import Request


def member(host, gpus="", cores=(0, 1, 2, 3), **more):
    machine = Machine(len(cores), 2**36, len(gpus), bool(gpus), can_pace=True, can_pin=True)
    interfaces = {"lo": ("127.0.0.1",), "eth0": ("10.0.0.1",), "ib0": ("10.1.0.1",)}
    ids = tuple(Gpu(host + gpu) for gpu in gpus)
    plain = Member(
        host, machine, host, "net", cores, ids, interfaces, "10.1.0.1", "10.0.0.1", None, {}
    )
    return replace(plain, **more)


def topology(*members):
    return Topology("srun", members)


def plan(*members, benchmark="allreduce", **options):
    return make_plan(Request(benchmark, options), members[0].machine, None, topology(*members))


@pytest.mark.parametrize(
    ("seen", "indices"), [(["01", "01"], [0, 1, 0, 1]), (["0", "1"], [0, 0, 0, 0])]
)
def test_ranks_get_a_gpu_each_whether_they_see_all_or_only_their_own(seen, indices):
    members = [member(host, gpus) for host in "ab" for gpus in seen]
    assert [placement.gpu_index for placement in topology(*members).placements(True)] == indices
    assert plan(*members).world.backend == "nccl"
    warnings = ["--gpus-per-task" in note for note in plan(*members).notes]
    assert warnings == ([] if 1 in indices else [True])


def test_two_nccl_ranks_on_one_gpu_are_named():
    members = member("a", "01"), member("a", "01"), member("b", "0"), member("b", "0")
    with pytest.raises(UsageError, match=r"ranks 2-3 would share one on b\. Start no more ranks"):
        plan(*members, backend="nccl")
    assert plan(*members).world.backend == "gloo"
    assert "3 GPUs present but unused" in plan(*members).notes[0]


def test_a_rank_without_a_gpu_is_named():
    with pytest.raises(UsageError, match="no CUDA or ROCm GPU was found on rank 1"):
        plan(member("a", "0"), member("b"), device="cuda")


def test_only_ranks_with_the_same_binding_share_out_its_cores():
    members = [member("a", cores=cores) for cores in ((0, 1), (2, 3), (0, 1))] + [member("b")]
    shares = [
        (s.core_index, s.ranks_on_cores, s.ranks_on_host)
        for s in topology(*members).placements(True)
    ]
    assert shares == [(0, 2, 3), (0, 1, 3), (1, 2, 3), (0, 1, 1)]
    assert plan(*members).notes == ()
    assert "2 ranks x 2 threads share 2 cores" in plan(*members, threads=2).notes[0]


def test_gloo_keeps_its_own_interface_unless_no_other_host_could_reach_it():
    debian = member("b", named_address="127.0.1.1")
    asked = member("c", named_address=None, requested_interface="ib0")
    made = topology(member("a"), debian, replace(debian, used_address="127.0.0.1"), asked)
    assert [placement.interface for placement in made.placements(True)] == [
        "ib0",
        "eth0",
        "eth0",
        "ib0",
    ]
    (note,) = made.interface_notes()
    assert note.startswith("The host name b resolves to loopback (127.0.1.1), so Gloo uses eth0")
    assert [placement.interface for placement in topology(debian, debian).placements(True)] == [
        "lo",
        "lo",
    ]


def test_an_interface_that_is_not_there_is_refused_with_those_that_are():
    with pytest.raises(UsageError, match=r"rank 1 on b names eth7.* from: eth0, ib0"):
        plan(member("a"), member("b", requested_interface="eth7"))


def test_hosts_with_one_name_are_told_apart():
    twin = member("a", network="other")
    assert topology(member("a"), twin, member("b"), twin).hosts == ["a#1", "a#2", "b", "a#2"]


def test_a_real_network_is_not_emulated_by_default():
    for second, links in (("a", {"native", "2.5gbit"}), ("b", {"native"})):
        cases = plan(member("a"), member(second), benchmark="ddp-step").cases
        assert {case.link for case in cases} == links


def test_differences_name_the_ranks():
    settings = [{"torch": "2.4", "same": "1"}] * 3 + [{"torch": "2.5", "same": "1"}]
    assert differences(settings) == ["Ranks differ in torch: 2.4 on ranks 0-2; 2.5 on rank 3."]


@given(st.integers(2, 5), st.integers(2, 5), st.randoms(use_true_random=False))
def test_groups_hold_every_rank_once_however_the_launcher_dealt_them(hosts, each, random):
    names = [f"host{index}" for index in range(hosts)] * each
    random.shuffle(names)
    for splitting, size, spanned in (("intra-node", each, 1), ("inter-node", hosts, hosts)):
        groups = rank_groups(splitting, names)
        assert sorted(rank for group in groups for rank in group) == list(range(len(names)))
        for group in groups:
            # torch numbers a group's ranks in rising order.
            assert group == sorted(group) and len(group) == size
            assert len({names[rank] for rank in group}) == spanned


@pytest.mark.parametrize(
    ("hosts", "options", "cause"),
    [
        ("aabb", {"groups": 3}, "must divide the number of ranks, which is 4"),
        ("aabb", {"groups": 0}, "2 ranks or more"),
        ("aab", {"groups": "inter-node"}, "a has 2 and b has 1"),
        ("ab", {"groups": "intra-node"}, "each host has a single rank"),
        ("aa", {"groups": "inter-node"}, "all ranks are on one host"),
        ("aa", {"groups": "intranode"}, "Did you mean intra-node"),
        ("aabb", {"groups": 2, "root": 2, "benchmark": "reduce"}, "between 0 and 1"),
    ],
)
def test_impossible_groups_are_refused(hosts, options, cause):
    with pytest.raises(UsageError, match=cause):
        plan(*map(member, hosts), **options)
