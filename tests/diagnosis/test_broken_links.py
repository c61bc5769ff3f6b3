"""What follows from failed TCP probes, on records."""

import socket
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import made_up
from commbench import api
from commbench.benchmarks.pairs.broken import broken_pairs
from commbench.core.errors import LARGE_LOST, NO_CONNECTION, Failure
from commbench.core.results import CaseResult
from commbench.core.units import MIB
from commbench.reports.rows import summary_rows
from commbench.store.parquet import write_run
from commbench.worker.tcp_probes import FailedProbe, _probe

HOSTS = [f"node{n}" for n in range(4)]


def pairs_run(*broken, status="failed"):
    results = []
    for number in range(3):
        case = made_up.case("pairs", 16 * MIB, between="hosts", group_size=2, pair_round=number)
        times = np.full((4, 6), 0.01)
        results.append(CaseResult(case, number, "ok", samples={"time_s": times}))
        for pair in filter(broken.__contains__, case.rank_groups(HOSTS)):
            times[pair] = 1e-6
            failure = Failure.of(NO_CONNECTION, pair, HOSTS)
            results.append(CaseResult(case, number, status, "some cause", failure=failure))
    run = made_up.run(*results)
    return replace(run, ranks=tuple(replace(one, host=HOSTS[one.rank]) for one in run.ranks))


def findings(*runs):
    return [(one.kind, *one.hosts, one.fault) for one in api.diagnose(runs).itertuples()]


def test_two_broken_pairs_of_one_round_are_stored_apart(tmp_path):
    write_run(pairs_run([0, 3], [1, 2]), path := tmp_path / "pairs.parquet")
    assert findings(*api.load(path)) == [
        ("failed-pair", "node0", "node3", True),
        ("failed-pair", "node1", "node2", True),
    ]


def test_a_broken_pair_has_no_time(tmp_path):
    write_run(run := pairs_run([1, 3]), path := tmp_path / "pairs.parquet")
    rows = summary_rows(api.load(path))
    assert len(rows) == 6
    assert [row["group_ranks"] for row in rows if row["time_s"] != 0.01] == [(1, 3)]
    stored = pq.read_table(path).to_pylist()
    in_pairs = [row for row in stored if row["time_s"] and row["group_index"] is not None]
    assert {row["time_s"][0] for row in in_pairs} == {0.01}
    # --resume repeats its round.
    assert len(run.finished_cases) == 2


def test_a_test_after_a_repair_clears_the_pair():
    assert [fault for *_, fault in findings(pairs_run([1, 3]), pairs_run())] == [False]


def test_pairs_that_were_only_skipped_make_no_suspect():
    run = pairs_run([0, 2], [1, 2], [2, 3], status="skipped")
    assert [(kind, fault) for kind, *_, fault in findings(run)] == 3 * [("failed-pair", False)]


def test_a_host_too_busy_to_reply_passes_the_probe():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert _probe(busy.getsockname(), 0.1) is None


@pytest.mark.parametrize("kind", [NO_CONNECTION, LARGE_LOST])
@pytest.mark.parametrize(
    ("interface", "expected"), [("", "skipped"), ("ib0", "skipped"), ("=eth0", "failed")]
)
def test_nccl_fails_only_on_an_interface_that_it_must_use(monkeypatch, kind, interface, expected):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", interface)
    peers = SimpleNamespace(
        rank=1,
        hosts=HOSTS,
        backend_name="nccl",
        failed_probes={(1, 3): FailedProbe(kind, "eth0", "refused")},
        all_gather=lambda value: [value] * 4,
        gloo_connects=bool,
    )
    ((status, reason, failure),) = broken_pairs([[0, 2], [1, 3]], peers)
    assert (status, failure) == (expected, Failure(kind, (1, 3), ("node1", "node3")))
    assert "over TCP on eth0" in reason and "NCCL was not tested" in reason
