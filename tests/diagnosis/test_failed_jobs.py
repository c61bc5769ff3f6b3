"""Logs of training jobs and of tests that failed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import nccl_log

import commbench
from commbench.diagnosis.findings import diagnose
from commbench.reports.diagnosis import diagnosis_lines
from driving import flat

RETRIES = (
    "NET/IB: Got completion from peer 10.0.0.1<53908> with status=12 opcode=129 len=8 vendor err "
    "129 (Recv) hca mlx5_3"
)
FULL = "Error: failed to extend /dev/shm/nccl-Ab12Cd to 9637892 bytes"
HEALTHY = (
    "NCCL version 2.27.5+cuda12.9",
    "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>",
    "Using network IB",
    "Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0/GDRDMA",
)


def info(host, *texts, pid=7):
    return "".join(f"{host}:{pid}:9 [0] NCCL INFO {text}\n" for text in texts)


def warn(host, text, source="init.cc"):
    return f"\n{host}:7:9 [0] {source}:12 NCCL WARN {text}\n"


def timeout(
    rank, sequence=912, operation="ALLREDUCE", size=4096, group="0(default_pg)", place=None
):
    prefix, place = f"[rank{rank}]:[E302 02:14:07.1 ProcessGroupNCCL.cpp:632]", place or rank
    return (
        f"{prefix} [Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{sequence}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        f"ran\n"
        f"{prefix} [PG ID 0 PG GUID {group} Rank {place}]  failure detected by watchdog at work "
        f"sequence id: {sequence} PG status: last enqueued work: {sequence}, last completed work: "
        f"{sequence - 1}\n"
    )


def signal(rank, enqueued):
    return (
        f"[rank{rank}]:[E302 02:14:08.0 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from rank 0. Last "
        f"enqueued "
        f"NCCL work: {enqueued}, last completed NCCL work: {enqueued}.This is most likely\n"
    )


def timeouts(*ranks, **fields):
    return "".join(timeout(rank, **fields) for rank in ranks)


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    def of(*texts, names=None, **options):
        folder = tmp_path_factory.mktemp("logs")
        for number, text in enumerate(texts):
            (folder / (names[number] if names else f"job-{number}.log")).write_text(text)
        commbench.import_logs(folder, out := tmp_path_factory.mktemp("out"), **options)
        return diagnose(commbench.load(out))

    return of


def said(diagnosis):
    return flat(" ".join(diagnosis_lines(diagnosis)))


def failed_test(*lines, hosts="aabb"):
    head = nccl_log(hosts=hosts).partition("     2097152 ")[0]
    return head + "".join(lines) + "b: Test NCCL failure common.cu:1102 'unhandled system error'\n"


OUT_OF_MEMORY = (
    '[rank2]:   File "/home/ada/train.py", line 41, in step\n'
    "[rank2]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"
)
STEPS = "".join(f"step {number} loss 2.1\n" for number in range(9))
KILLED = (
    "Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-02_02:04:07\n"
    "  host      : node-b\n  rank      : 2 (local_rank: 0)\n  exitcode  : -9 (pid: 7)\n"
)


@pytest.mark.parametrize(
    ("texts", "kind", "ranks", "words"),
    [
        ([timeouts(0, 1, 3) + signal(2, 911)], "stuck-rank", (2,), "never entered all-reduce 912"),
        ([timeout(0), timeout(1), signal(2, 911)], "stuck-rank", (2,), "Ranks 0-1 wait for it"),
        (["[rank2]: saving\n" + timeouts(0, 1, 3)], "stuck-rank", (2,), "logged no timeout"),
        ([timeouts(0, 5)], "hang", (), "no timeout of ranks 1-4"),
        ([timeouts(0, 1)], "hang", (), "unknown which ranks are missing"),
        (
            [timeouts(0, 1) + timeout(2, operation="BROADCAST")],
            "collective-mismatch",
            (2,),
            "made a call",
        ),
        ([timeouts(0, 2) + timeout(1, size=8)], "collective-mismatch", (1,), "other sizes"),
        # Two groups with one name.
        (
            [timeout(1, group="5") + timeout(3, size=8, group="5", place=1)],
            "hang",
            (),
            "process group 5",
        ),
        (
            [OUT_OF_MEMORY + warn("a", RETRIES) + timeouts(0, 1)],
            "stuck-rank",
            (2,),
            "`step` (train.py:41)",
        ),
        ([KILLED + timeouts(0, 1)], "stuck-rank", (2,), "Rank 2 on node-b died"),
        (
            [timeouts(0, 1) + signal(2, 911) + KILLED.replace("2 (l", "0 (l")],
            "stuck-rank",
            (2,),
            "never",
        ),
        ([warn("a", RETRIES) + timeouts(0, 1)], "nccl-error", (), "retries were exceeded"),
        ([OUT_OF_MEMORY + STEPS + timeouts(0, 2) + signal(1, 911)], "stuck-rank", (1,), "never"),
        # Buffered output can follow a real crash.
        ([OUT_OF_MEMORY + STEPS + timeouts(0, 1)], "stuck-rank", (2,), "failed first"),
        ([timeouts(0, 1, 3) + timeout(2)[:150]], "hang", (), "rank 2 waits in a collective"),
        (
            ["srun: error: b: task 5: Out Of Memory\n" + warn("a", RETRIES) + timeouts(0, 1)],
            "stuck-rank",
            (),
            "A task on b ran out of main memory",
        ),
        (
            ["srun: error: Node failure on b\n" + timeouts(0, 1, 3)],
            "stuck-rank",
            (),
            "b was lost",
        ),
        (
            [
                "[rank0]: RuntimeError: DDP expects same model across all ranks, but Rank 0 has 9 "
                "params, while rank 3 has inconsistent 0 params.\n"
            ],
            "collective-mismatch",
            (3,),
            "Rank 3 differs",
        ),
        (
            ["[rank0]: RuntimeError: [Rank 0]: Ranks 2, 5 failed to pass monitoredBarrier in 9 ms"],
            "stuck-rank",
            (2, 5),
            "did not reach monitored_barrier",
        ),
        (
            [
                info("a", "comm 0x1 rank 0 nranks 3 cudaDev 0 - Init COMPLETE")
                + "".join(
                    f"[rank{n}]:[E302 02:14:07.1 WorkNCCL.cpp:9] [TC][rank={n}][name=0] Operation "
                    "timed out after 600000 ms\n"
                    for n in (0, 2)
                )
            ],
            "stuck-rank",
            (1,),
            "logged no timeout",
        ),
    ],
    ids=range(20),
)
def test_a_log_names_the_ranks_at_fault_as_far_as_it_can(diagnosed, texts, kind, ranks, words):
    (found,) = diagnosed(*texts).findings
    assert (found.kind, found.ranks, found.fault) == (kind, ranks, True)
    assert words in found.message


@pytest.mark.parametrize(
    ("lines", "hosts", "words"),
    [
        ([info("a", HEALTHY[1]), warn("b", RETRIES)], "b", "b (card mlx5_3, peer a at 10.0.0.1)"),
        (
            [warn("a", "NET/IB : mlx5_3:1 Got async event : port error"), warn("b", RETRIES)],
            "a",
            "link went down",
        ),
        ([warn("b", RETRIES.replace("status=12", "status=IBV_WC_LOC_PROT_ERR(4)"))], "b", "ACS"),
        ([warn("b", FULL), warn("a", RETRIES)], "b", "--shm-size"),
        (
            [warn("a", "Cuda failure 1 'invalid argument'", "transport/nvls.cc")],
            "a",
            "NCCL_NVLS_ENABLE=0",
        ),
        (
            [
                warn("b", "Cuda failure 800"),
                warn("b", "MNNVL (cliqueSize 4) is available but not working"),
            ],
            "b",
            "IMEX",
        ),
        (
            [
                info("a", "Bootstrap: Using br-0a:172.18.0.1<0>"),
                warn("b", "socketPollConnect: connect to 172.18.0.1<4> returned No route to host"),
            ],
            "ab",
            "That address is br-0a on a",
        ),
    ],
    ids=range(7),
)
def test_the_first_error_replaces_the_advice_to_test_again(diagnosed, lines, hosts, words):
    found = diagnosed(failed_test(*lines))
    assert [(one.kind, "".join(one.hosts)) for one in found.findings] == [("nccl-error", hosts)]
    assert words in said(found) and "pairs" not in said(found) and "NCCL_DEBUG" not in said(found)


def test_sixteen_hosts_with_one_problem_are_one_finding(diagnosed):
    logs = [warn(f"n{n}", FULL.replace("Ab", str(n))) for n in range(16)]
    for texts in (logs, ["".join(logs)]):
        (found,) = diagnosed(*texts).findings
        assert len(found.hosts) == 16


def test_an_unknown_warning_is_quoted_with_no_guess(diagnosed):
    (found,) = diagnosed(warn("a", "The flux is low in /home/ada/x, token=hunter2")).findings
    assert not found.fault and found.message.endswith(
        'a logged "The flux is low in ~/x, token=***".'
    )


def test_a_test_that_fails_before_its_table_needs_no_flag(diagnosed):
    text = (
        "# nThread 1 nGpus 1\n# Using devices\nn1: Test CUDA failure c.cu:1 'system not yet "
        "initialized'\n"
    )
    (found,) = diagnosed(text).findings
    assert found.hosts == ("n1",) and "Fabric Manager is not running" in found.message


def test_a_test_that_hangs_before_its_first_row(diagnosed):
    head = nccl_log(hosts="aa").partition("     2097152 ")[0]
    (found,) = diagnosed(
        head + "slurmstepd: error: *** STEP 8.0 CANCELLED DUE TO TIME LIMIT ***\n"
    ).findings
    assert found.fault and "NCCL_P2P_DISABLE=1" in found.remedy


@pytest.mark.parametrize(("network", "faults"), [("Socket", [("a", "b")]), ("IB", [])])
def test_a_failed_efa_plugin_matters_only_if_tcp_takes_its_place(diagnosed, network, faults):
    failed = "NET/OFI aws-ofi-nccl initialization failed"
    text = "".join(warn(host, failed) + info(host, f"Using network {network}") for host in "ab")
    assert [one.hosts for one in diagnosed(text).findings] == faults


def test_a_jobs_setup_is_checked_without_a_table(diagnosed):
    older = info("b", "NCCL version 2.21.5+cuda12.4", "Using network Socket")
    found = diagnosed(info("a", *HEALTHY) + older).findings
    assert [(one.kind, one.fault) for one in found] == [
        ("socket-fallback", True),
        ("mismatch", True),
    ]


def test_one_gpu_without_gpudirect_is_named(diagnosed):
    text = info("a", *HEALTHY) + info("a", HEALTHY[3].removesuffix("/GDRDMA")).replace(
        "[0] N", "[1] N"
    )
    (found,) = diagnosed(text).findings
    assert not found.fault and "GPU 1 of a" in found.message
    assert not diagnosed(text.replace("[send] via NET/IB/0\n", "[receive] via NET/IB/0\n")).findings


def test_debug_files_join_the_test_of_their_processes(diagnosed):
    files = nccl_log(hosts="ab"), *(info(host, "Using network Socket") for host in "ab")
    found = diagnosed(*files, info("c", *HEALTHY), names=["test.log", "a.7", "b.7", "c.7"])
    assert [(one.kind, one.hosts) for one in found.findings] == [("socket-fallback", ("a", "b"))]
    assert len(found.evidence.results) == 2 and "test.log" in found.findings[0].message


def test_single_hosts_are_each_others_baseline(diagnosed):
    rates = {"a": 400, "b": 390, "c": 410, "d": 200}
    (found,) = diagnosed(
        *(nccl_log(hosts=host * 4, gb_s=rate) for host, rate in rates.items())
    ).findings
    assert (found.kind, found.hosts, found.fault) == ("slow-host", ("d",), True)


@settings(max_examples=60)
@given(data=st.data())
def test_a_line_that_other_output_tears_invents_no_host_and_no_fault(diagnosed, data):
    lines = "".join(
        info(f"node-{h}", *HEALTHY, pid=pid) for h in "ab" for pid in (71, 72)
    ).splitlines(True)
    index = data.draw(st.integers(0, len(lines) - 1))
    cut = data.draw(st.integers(0, len(lines[index]) - 1))
    other = data.draw(st.sampled_from(["step 10 loss 7.9", "step 10 loss 7.9\n", "\n", lines[0]]))
    lines[index] = lines[index][:cut] + other + lines[index][cut:]
    found = diagnosed("".join(lines))
    assert found.faults == [] and sorted(found.evidence.results[0].hosts) == ["node-a", "node-b"]


def test_a_caught_exception_and_a_time_limit_are_no_faults(diagnosed):
    assert diagnosed(OUT_OF_MEMORY + STEPS + info("a", *HEALTHY)).findings == []
    limit = "slurmstepd: error: *** JOB 4 ON a CANCELLED AT 2026-03-02T10:00:00 DUE TO TIME LIMIT"
    (found,) = diagnosed(f"{info('a', *HEALTHY)}{limit} ***\n{OUT_OF_MEMORY}").findings
    assert (found.kind, found.fault, found.ranks) == ("cancelled", False, ())


def test_secrets_in_a_printed_dictionary_are_not_stored(diagnosed):
    error = """[rank0]: ValueError: {"api_key": "abc123", 'password': 'x9y8'} in /u/homes/ada/f"""
    (found,) = diagnosed(error).findings
    assert """{"api_key": "***", 'password': '***'} in ~/f""" in found.message


def test_a_jobs_output_joins_its_debug_files(diagnosed):
    output = "[rank0]: torch.distributed.DistBackendError: NCCL error: remote process exited\n"
    found = diagnosed(output, warn("a", RETRIES), names=["job.err", "nccl.a.7.log"]).findings
    assert [one.kind for one in found] == ["nccl-error"]
