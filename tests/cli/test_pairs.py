"""Finding a bad host live, among hosts with links of their own."""

import re

import pytest
from hosts import NoHostsError, by_hand, hosts_on_a_bridge

from driving import commbench, rows_of


def test_a_host_with_a_quarter_of_the_rate_is_named_and_none_when_all_are_equal(started, tmp_path):
    try:
        with hosts_on_a_bridge(4, "100mbit", tmp_path) as hosts:
            for out, rate in (("equal", "100mbit"), ("uneven", "25mbit")):
                hosts[2].set_rate(rate)
                for command in by_hand(
                    hosts, "pairs", "--sizes", "8,1M", "--iters", 6, "--out", out
                ):
                    started.start(command, cwd=tmp_path)
                outcomes = started.ended(seconds=150)
                assert [done.returncode for done in outcomes[-4:]] == [0] * 4, outcomes[-4].stderr
    except NoHostsError as error:
        pytest.skip(f"cannot make network namespaces: {error}")
    equal, uneven = (
        [(one["kind"], *one["hosts"]) for one in rows_of("diagnose", tmp_path / out, code=code)]
        for out, code in (("equal", 0), ("uneven", 1))
    )
    assert equal == []
    assert uneven == [
        ("suspect-host", "node2"),
        *(
            ("slow-pair", *pair)
            for pair in (("node0", "node2"), ("node1", "node2"), ("node2", "node3"))
        ),
    ]
    assert len(re.findall(r"(?m)^node. - node. .* slow$", outcomes[-4].stdout)) == 3
    (picture,) = commbench("plot", tmp_path / "uneven", "--image", "svg").stdout.split()
    assert picture.endswith("pairs.svg")
