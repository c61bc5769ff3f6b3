"""Ranks that a launcher started, on this host. A dry run joins and checks, and needs no torch."""

import os
import shutil
import socket
import sys

import pytest
import typer

from commbench import api
from commbench.cli.main import build_app, commands
from driving import COMMBENCH, QUICK, stored_rows, wait_until

SMALL = ("allreduce", "--sizes", "1K", "--chunks", "none", *QUICK)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def rank(started, port, tmp_path):
    def start(number, *words, size=2, **env):
        place = {
            "RANK": number,
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        return started.start([*COMMBENCH, *words], place | env, tmp_path)

    return start


def test_different_plans_stop_the_run_and_name_the_ranks(started, rank):
    for number, sizes in enumerate(["1M", "1024k", "2M", "2M"]):
        rank(number, "allreduce", "--sizes", sizes, size=4)
    leader, *others = started.ended()
    assert leader.stderr.splitlines() == [
        "rank 0: commbench allreduce --sizes 1M",
        "ranks 2-3: commbench allreduce --sizes 2M",
        "Error: The plan of ranks 2-3 differs from rank 0's. Give every rank the same command.",
    ]
    assert {(one.returncode, one.stdout, one.stderr) for one in others} == {(2, "", "")}
    assert leader.returncode == 2


def test_no_rank_runs_a_model_that_only_another_named(started, rank, tmp_path):
    (tmp_path / "net.py").write_text("open('ran', 'w')")
    rank(0, "ddp-step", "--model", "tiny")
    rank(1, "ddp-step", "--model", "net.py")
    assert [done.returncode for done in started.ended()] == [2, 2]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        (("--ranks", 4), {}, "--ranks 4 conflicts with the launcher"),
        (("--ranks", "2,4"), {}, "--ranks 4 conflicts with the launcher"),
        ((), {"size": 1}, "This job has a single rank"),
        (("--dry-run",), {"MASTER_PORT": ""}, "MASTER_PORT is not"),
    ],
)
def test_what_is_plainly_wrong_is_refused_without_waiting(started, rank, words, env, cause):
    rank(0, *SMALL, *words, **env)
    (done,) = started.ended()
    assert done.returncode == 2 and cause in done.stderr and "--launcher none" in done.stderr


def test_a_launchers_variables_can_be_ignored(started, rank):
    rank(1, *SMALL, "--launcher", "none", "--ranks", 3, "--dry-run")
    assert "1 case on 3 ranks" in started.ended()[0].stdout


def test_a_port_in_use_is_explained_by_both_sides(started, rank, port):
    with socket.create_server(("127.0.0.1", port)):
        rank(0, *SMALL)
        rank(1, *SMALL, "--timeout", 1)
        leader, other = started.ended()
    assert leader.returncode == 2 and f"Port {port}, where rank 0 waits" in leader.stderr
    assert other.returncode == 3 and "is not a compatible commbench" in other.stderr
    assert "MASTER_PORT" in leader.stderr and "MASTER_PORT" in other.stderr


@pytest.mark.parametrize(
    ("number", "cause"), [(0, "ranks 1-2 of 3 never joined"), (1, "cannot reach rank 0")]
)
def test_a_rank_that_never_joins_is_named(started, rank, number, cause):
    rank(number, *SMALL, "--timeout", 1, size=3)
    (done,) = started.ended()
    assert done.returncode == 3 and "while joining" in done.stderr and cause in done.stderr


@pytest.mark.parametrize(
    ("places", "cause"),
    [([(0, 3), (1, 3), (1, 3)], "Two processes are rank 1"), ([(0, 2), (1, 3)], "counts 3")],
)
def test_ranks_that_do_not_form_one_job_are_refused(started, rank, places, cause):
    for number, size in places:
        rank(number, *SMALL, size=size)
    outcomes = started.ended()
    assert {done.returncode for done in outcomes} == {2} and cause in outcomes[0].stderr


def test_whatever_else_calls_the_port_does_no_harm(started, rank, port):
    rank(0, *SMALL, "--dry-run")
    with socket.socket() as idle, socket.socket() as talkative:
        wait_until(lambda: idle.connect_ex(("127.0.0.1", port)) == 0)
        talkative.connect(("127.0.0.1", port))
        talkative.sendall(b'GET / HTTP/1.1\r\n\x80\x04\n{"kind": "done"}\n')
        rank(1, *SMALL, "--dry-run")
        leader, other = started.ended()
    assert (leader.returncode, other.returncode, other.stdout, other.stderr) == (0, 0, "", "")
    assert "on 2 ranks" in leader.stdout


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
def test_mpiruns_binding_is_kept(started, tmp_path):
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs 2 cores")
    # The reverse of how commbench itself would place them.
    bound = [["-np", 1, "taskset", "-c", core, *COMMBENCH, *SMALL] for core in (cores[1], cores[0])]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    started.start([*mpirun, *bound[0], ":", *bound[1]], cwd=tmp_path)
    (done,) = started.ended()
    assert done.returncode == 0 and done.stdout.count("started by mpirun") == 1
    (run,) = api.load(tmp_path / "results")
    assert [rank.cores for rank in run.ranks] == [(cores[1],), (cores[0],)]
    assert [row["status"] for row in stored_rows(run)] == ["ok"]


def test_ranks_end_when_their_launcher_is_killed(started, endless, tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    meeting = ("--standalone", "--local-addr", "127.0.0.1")
    command = [*torchrun, *meeting, "-m", "commbench", *endless.words]
    agent = started.start(command, endless.env, tmp_path)
    endless.await_second_case(tmp_path / "results")
    agent.kill()
    assert "lost its launcher while measuring" in started.ended()[0].stderr
    assert [row["status"] for row in stored_rows(tmp_path / "results")] == ["ok", "failed"]


def test_every_flag_passes_through_torchrun():
    from torch.distributed.run import get_args_parser

    for name, command in typer.main.get_command(build_app(commands())).commands.items():
        flags = [flag for one in command.params for flag in (*one.opts, *one.secondary_opts)]
        words = [name, *(word for flag in flags for word in (flag, "1", f"{flag}=1"))]
        assert (
            get_args_parser().parse_args(["-m", "commbench", *words]).training_script_args == words
        )
