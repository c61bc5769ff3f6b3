"""Finding a bad host live, among hosts with links of their own."""

import re

import pytest
from hosts import NoHostsError, by_hand, hosts_on_a_bridge

from driving import commbench, rows_of


def test_only_the_host_with_a_quarter_of_the_rate_is_named(started, tmp_path):
    try:
        with hosts_on_a_bridge(4, "100mbit", tmp_path) as hosts:
            hosts[2].set_rate("25mbit")
            for command in by_hand(hosts, "pairs", "--sizes", "8,1M", "--iters", 6):
                started.start(command, cwd=tmp_path)
            outcomes = started.ended(seconds=150)
    except NoHostsError as error:
        pytest.skip(f"cannot make network namespaces: {error}")
    assert [done.returncode for done in outcomes] == [0] * 4, outcomes[0].stderr
    # Other tests run meanwhile.
    findings = [f for f in rows_of("diagnose", cwd=tmp_path, code=1) if f["kind"] != "busy-host"]
    assert [(one["kind"], *one["hosts"]) for one in findings] == [
        ("suspect-host", "node2"),
        ("slow-pair", "node0", "node2"),
        ("slow-pair", "node1", "node2"),
        ("slow-pair", "node2", "node3"),
    ]
    assert len(re.findall(r"(?m)^node. - node. .* slow$", outcomes[0].stdout)) == 3
    (picture,) = commbench("plot", tmp_path / "results", "--image", "svg").stdout.split()
    assert picture.endswith("pairs.svg")
