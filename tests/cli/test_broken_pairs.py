"""`pairs` names the pairs whose link is broken, and measures the others."""

import json
import re

import pytest
from hosts import NoHostsError, by_hand, hosts_on_a_bridge

from driving import QUICK, commbench, flat, in_ranks, rows_of

# A short --timeout would shorten the probes too, but ranks start slowly under load.
SHORT_PROBES = """
    from commbench.worker import pairwise
    pairwise.MAX_PROBE_WAIT_S = 1.5
"""


@pytest.fixture
def hosts(request, tmp_path):
    try:
        with hosts_on_a_bridge(request.param, "1gbit", tmp_path) as made:
            yield made
    except NoHostsError as error:
        pytest.skip(f"cannot make network namespaces: {error}")


@pytest.fixture
def run_pairs(started, tmp_path):
    """Takes each rank's host. Returns rank 0's output, and the findings about failures."""

    def run(hosts, *words):
        env = in_ranks(tmp_path, SHORT_PROBES)
        for command in by_hand(hosts, "pairs", "--sizes", "8,64K", *QUICK, *words):
            started.start(command, env, tmp_path)
        outcomes = started.ended(seconds=110)
        assert [done.returncode for done in outcomes] == [3] * len(hosts), outcomes[0].stderr
        findings = rows_of("diagnose", cwd=tmp_path, code=1)
        return outcomes[0], [one for one in findings if one["kind"].startswith(("fail", "suspect"))]

    return run


def drop_new_connections_to(host):
    """As a firewall does: the host can still connect to others."""
    device = f"dev {host.name}"
    try:
        host.switch.shell(
            f"tc qdisc replace {device} root handle 1: htb;"
            f"tc class add {device} parent 1: classid 1:1 htb rate 1mbit;"
            f"tc qdisc add {device} parent 1:1 pfifo limit 0;"
            # TCP's flags have SYN and no ACK.
            f"tc filter add {device} parent 1: protocol ip u32 match u8 2 0x12 at 33 flowid 1:1"
        )
    except NoHostsError as error:
        pytest.skip(f"cannot filter packets: {error}")


@pytest.mark.parametrize("hosts", [4], indirect=True)
def test_a_wrong_mtu_on_rank_0s_own_port(hosts, run_pairs, tmp_path):
    hosts[0].switch.shell("ip link set node0 mtu 1500")
    done, findings = run_pairs(hosts)
    assert [(one["kind"], *one["hosts"]) for one in findings] == [
        ("suspect-host", "node0"),
        *(("failed-pair", "node0", f"node{other}") for other in (1, 2, 3)),
    ]
    assert "small packets pass, but large ones do not" in findings[1]["message"]
    assert "MTU" in findings[1]["remedy"]
    assert len(re.findall(r"(?m)^node0 - node. .* large packets lost$", done.stdout)) == 3
    assert len(re.findall(r"(?m)^node[12] - node. +[0-9.]+ .s +[0-9]", done.stdout)) == 3
    assert "3 pairs could not be measured" in done.stderr


@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_a_missing_route_between_hosts_with_several_ranks(hosts, run_pairs):
    # node1 gets an error at once, and node2 never gets a reply.
    hosts[1].shell(f"ip route add unreachable {hosts[2].address}")
    done, findings = run_pairs([*hosts, hosts[2]], "--between", "ranks", "--format", "json")
    assert [(one["kind"], one["ranks"]) for one in findings] == [
        ("failed-pair", [1, 2]),
        ("failed-pair", [1, 3]),
    ]
    assert "ip route get" in findings[0]["remedy"]
    assert (
        "node1 and node2 cannot connect over TCP on eth0 (from node1: No route to host; "
        "from node2: no reply in 1.5 s)"
    ) in flat(done.stderr)
    rows = json.loads(done.stdout)
    assert len(rows) == 12
    for row in rows:
        is_broken = row["group_hosts"] == ["node1", "node2"]
        assert (row["status"], row["checked"]) == (("failed", False) if is_broken else ("ok", True))


@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_a_firewall_counts_only_where_gloo_must_cross_it(hosts, run_pairs, tmp_path):
    # Of two ranks, Gloo connects from one to the other, so node1 has one pair of each kind.
    drop_new_connections_to(hosts[1])
    _, (finding,) = run_pairs(hosts)
    assert finding["kind"] == "failed-pair" and "node1" in finding["hosts"]
    assert commbench("show", cwd=tmp_path).stdout.count("no TCP connection") == 1
