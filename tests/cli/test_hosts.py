"""Separate hosts, which share no result folder, under real launchers and real faults."""

import json
import shutil
import signal
import time

import pytest
from hosts import NoHostsError, hosts_on_a_bridge, mpirun, torchrun

import own_models
from commbench import api
from driving import COMMBENCH, QUICK, Endless, commbench, flat, statuses, suite_of

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
FAILED = [("ok", "failed"), ("failed", "failed")]


@pytest.fixture
def hosts(tmp_path):
    try:
        with hosts_on_a_bridge(2, "1gbit", tmp_path) as made:
            for host in made:
                (tmp_path / host.name).mkdir()
            yield made
    except NoHostsError as error:
        pytest.skip(f"cannot make network namespaces: {error}")


@pytest.fixture
def on_each(started, hosts, tmp_path):
    """Starts a rank a host with no launcher, so that nothing but commbench ends them."""

    def start(*words, **env):
        for rank, host in enumerate(hosts):
            place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "node0", "MASTER_PORT": 29500}
            started.start(host.command(*COMMBENCH, *words), place | env, tmp_path / host.name)
        return tmp_path / "node0" / "results"

    return start


def test_torchrun_across_hosts(started, hosts, tmp_path):
    suite = suite_of(
        tmp_path,
        {"name": "allreduce", "sizes": "16M", "chunks": "none", "expect": "1gbit"},
        {"name": "ddp-step", "model": f"{own_models.__file__}:plain", "chunks": "default"},
    )
    for index, variables in enumerate(({"NCCL_ALGO": "Ring"}, {"NCCL_PROTO": "LL"})):
        words = ("run", suite, *QUICK, "--format", "json", *(("--out", "other") if index else ()))
        started.start(torchrun(hosts, index, 1, *words), variables, tmp_path / hosts[index].name)
    first, second = started.ended(seconds=110)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    transfer, step = json.loads(first.stdout)
    for row in (transfer, step):
        assert (row["status"], row["hosts"], row["link"]) == ("ok", 2, "native")
        assert row["launcher"] == "torchrun"
    # A bound that load cannot break. How close the link comes is for `make bench`.
    assert transfer["expect_share"] < 1.03
    # The hosts' clocks are 1,000 s apart.
    assert transfer["skew_s"] < 10
    assert "resolves to loopback (127.0.1.1)" in flat(first.stderr)
    assert "set GLOO_SOCKET_IFNAME" in flat(first.stderr)
    assert list((tmp_path / "node1").iterdir()) == []
    # Different variables are only a warning.
    for text in (first.stderr, commbench("show", tmp_path / "node0" / "results").stdout):
        assert "Ranks differ in NCCL_ALGO: Ring on rank 0; unset on rank 1." in flat(text)
        assert "Ranks differ in NCCL_PROTO: unset on rank 0; LL on rank 1." in flat(text)
    ranks = api.load(tmp_path / "node0" / "results")[0].ranks
    assert [(rank.host, rank.interface) for rank in ranks] == [("node0", "eth0"), ("node1", "eth0")]


@needs_mpirun
def test_mpirun_across_hosts_with_groups(started, hosts, tmp_path):
    names = ["allreduce", "broadcast", "allgather", "reduce-scatter", "reduce", "alltoall"]
    table = {"name": [*names, "sendrecv", "barrier"], "groups": ["intra-node", "inter-node"]}
    suite = suite_of(tmp_path, table, sizes="4M", chunks="1M", root=1)
    words = ("run", suite, *QUICK, "--format", "json")
    started.start(mpirun(hosts, 2, tmp_path, *words), cwd=tmp_path)
    (done,) = started.ended(seconds=110)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    assert [(row["status"], row["groups"], row["group_ranks"]) for row in rows] == 8 * [
        *(("ok", "intra-node", [0, 1]), ("ok", "intra-node", [2, 3])),
        *(("ok", "inter-node", [0, 2]), ("ok", "inter-node", [1, 3])),
    ]
    for row in rows[:4]:
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"])
    # Both groups' 4 MiB cross one link, less the 512 KiB that it lets through at once.
    result = api.load(tmp_path / "results")[0].results[1]
    spans_s = (result.samples["late_s"] + result.samples["time_s"]).max(axis=0)
    assert spans_s.min() + result.facts.clock_error_s > 7 * 2**20 / 125e6
    assert "Group 1: ranks 1, 3 on node0, node1" in done.stderr


@needs_mpirun
def test_a_rank_that_mpirun_started_is_killed(started, endless, hosts, tmp_path):
    # mpirun then kills rank 0 before it has saved.
    (endless.folder / "slow-save").touch()
    started.start(mpirun(hosts, 1, tmp_path, *endless.words), endless.env, tmp_path)
    endless.await_second_case(tmp_path / "results")
    (victim,) = (w for w in started.workers() if w.environ()["OMPI_COMM_WORLD_RANK"] == "1")
    victim.parent().kill()
    (done,) = started.ended()
    assert done.returncode != 0
    assert done.stderr.count("Error: Rank 1 on node1 died while measuring") == 1
    assert statuses(tmp_path / "results")[0][0] == "ok"


def test_loopback_as_the_interface_is_refused_across_hosts(started, on_each):
    on_each(*Endless.words, GLOO_SOCKET_IFNAME="lo")
    for done in started.ended():
        assert done.returncode == 2
        assert "which other hosts cannot reach" in done.stderr and "from: eth0" in done.stderr


def test_a_cut_link_ends_both_sides(started, endless, hosts, on_each):
    out = on_each(*endless.impatient, **endless.env)
    endless.await_second_case(out)
    hosts[1].shell("ip link set eth0 down")
    first, second = started.ended()
    assert (first.returncode, second.returncode) == (3, 3)
    assert "Rank 1 on node1" in first.stderr and "while measuring" in first.stderr
    assert "Rank 0 stopped responding" in second.stderr
    assert "link is down" in first.stderr and "link is down" in second.stderr
    assert statuses(out) == FAILED


def test_a_stopped_rank_0_ends_with_the_others(started, endless, on_each):
    out = on_each(*endless.impatient, **endless.env)
    endless.await_second_case(out)
    # A ping at the normal speed of the clock sets the timer that resumes a stopped rank.
    time.sleep(2)
    (worker,) = started.workers(0)
    worker.parent().suspend()
    worker.suspend()
    first, second = started.ended()
    assert (first.returncode, second.returncode) == (3, 3)
    assert "Rank 1" not in first.stderr + second.stderr
    assert "Rank 0 on node0" in first.stderr and "stopped" in first.stderr
    assert statuses(out) == FAILED


def test_the_others_end_when_rank_0_is_killed(started, endless, on_each):
    out = on_each(*endless.words, **endless.env)
    endless.await_second_case(out)
    started.processes[0].kill()
    _, second = started.ended()
    assert second.returncode == 3 and "Error: Rank 0 died" in second.stderr
    assert statuses(out) == [("ok", "unfinished")]


def test_a_signal_on_one_host_ends_all_cleanly(started, endless, on_each):
    (endless.folder / "slow-save").touch()
    out = on_each(*endless.words, **endless.env)
    endless.await_second_case(out)
    started.processes[1].send_signal(signal.SIGTERM)
    for done in started.ended():
        assert done.returncode == 130
        assert "Rank 1 on node1 got SIGTERM while measuring." in done.stderr
    assert statuses(out) == [("ok", "interrupted")]
