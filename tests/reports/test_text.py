import csv
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.core.case import Facts
from commbench.render.export import as_csv, as_json, as_markdown
from commbench.reports.markdown import run_markdown
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from made_up import MIB, result, run, step

times = st.lists(st.floats(1e-5, 100), min_size=7, max_size=7)


@given(times, times, st.integers(1, 2**40), st.sampled_from(["native", "2.5gbit", "250mbit"]))
def test_tables_fit_80_columns(first, second, size, link):
    parts = {"compute_s": [min(first)] * 7, "comm_s": [max(first)] * 7}
    made = run(
        result(first, size, link=link),
        result(second, size, chunk=size // 3 + 1, link=link),
        result(first, size, link=link, compute="1x", samples=parts),
        result(first, size + 1, link=link, status="skipped"),
        step(first, "default", link=link),
        step(second, 1000001, link=link),
    )
    for shown in (made, replace(made, expect_bit_s=10**12)):
        assert max(map(len, run_lines(shown, verbose=True))) <= 80


def test_every_emulated_row_is_marked():
    made = run(step([2.0] * 6, MIB, link="1gbit"), result([1.0] * 6, link="1gbit"))
    lines = run_lines(made, verbose=True)
    rows = [line for line in lines if line.startswith("1gbit")]
    assert len(rows) == 4 and all(row.startswith("1gbit*") for row in rows)
    assert "* marks an emulated link" in "".join(lines)


def test_a_transfer_that_beats_its_emulated_rate_is_explained():
    def text(time_s):
        return " ".join(run_lines(run(result([time_s] * 6, size=125_000, link="1gbit"))))

    assert "faster than 1gbit" in text(0.0005)
    assert "faster than 1gbit" not in text(0.001)


def test_an_overlap_that_is_noise_says_so():
    text = " ".join(run_lines(run(step([1.1, 1.2, 1.5, 1.5, 1.9, 2.0], MIB)), verbose=True))
    assert "50%?" in text and "too uncertain" in text


@pytest.mark.parametrize("label", ["=1+1", "+x", "-x", "@x", " =1"])
def test_csv_cells_are_no_formulas_but_negative_numbers_stay_numbers(label):
    rows = summary_rows([run(step([2.5], 0), label=label)])
    (row,) = csv.DictReader(io.StringIO(as_csv(rows)))
    assert (row["label"], row["overlap"]) == ("'" + label, "-0.5")


def test_a_label_stays_text():
    label = "[red]a|b\x1b[2J\n<i>*c*"
    made = run(result([1.0]), label=label)
    assert "[red]a|b\\x1b[2J\\n<i>*c*" in "".join(run_lines(made))
    assert json.loads(as_json(summary_rows([made])))[0]["label"] == label
    table = as_markdown(summary_rows([made]))
    assert table.count("\n") == 3
    assert r"\[red\]a\|b\\x1b\[2J\\n&lt;i>\*c\*" in table


def test_compute_that_outlasts_the_amount_asked_for_is_explained():
    def text(compute_s):
        parts = {"compute_s": [compute_s], "comm_s": [1.0]}
        return " ".join(run_lines(run(result([1.0], compute="1ms", samples=parts))))

    assert "longer than --compute" in text(0.01)
    assert "longer than --compute" not in text(0.0011)


@pytest.mark.parametrize(("share", "noted"), [(None, False), (0.01, False), (0.1, True)])
def test_time_lost_to_a_virtual_machines_host_is_noted(share, noted):
    made = replace(result([1.0]), facts=Facts(steal_share=share))
    assert ("The host took" in " ".join(run_lines(run(made)))) == noted


def ddp_sweep(**fields):
    times = {MIB: [1.3, 1.7] * 3, "default": [1.6] * 6}
    return run(*(step(one, cap, link="1gbit") for cap, one in times.items()), **fields)


def test_by_default_a_link_has_one_table_and_a_run_two_notes():
    def count(start, verbose):
        return sum(line.startswith(start) for line in run_lines(ddp_sweep(), verbose))

    assert (count("link ", False), count("Note:", False)) == (1, 2)
    assert count("link ", True) == 3 and count("Note:", True) > 2


def test_markdown_is_the_answer_and_the_same_table():
    first, _, table, *_ = run_markdown(ddp_sweep(), verbose=False).split("\n\n")
    assert first.startswith("On the emulated 1gbit link, the step takes 1.60 s, and")
    in_markdown = [line.replace("|", " ").replace("\\", "").split() for line in table.splitlines()]
    printed = [line.split() for line in run_lines(ddp_sweep()) if line[:5] in ("link ", "1gbit")]
    assert [in_markdown[0], *in_markdown[2:]] == printed


def test_a_note_says_what_more_time_would_buy():
    text = " ".join(" ".join(run_lines(ddp_sweep(elapsed_s=60.0))).split())
    # Four times the rounds: three times 24.6 s more, rounded up to whole minutes.
    assert "--time 3m would halve the overlap intervals" in text


@pytest.mark.parametrize(("shares", "noted"), [(None, 0), ((0.0, 0.04), 0), ((0.0, 0.5), 1)])
def test_a_busy_neighbor_is_the_first_note(shares, noted):
    made = replace(result([1.0]), facts=Facts(busy_shares=shares, steal_share=0.5))
    text = " ".join(" ".join(run_lines(run(made))).split()).split("Note: ")[1]
    assert text.count("on node took up to 50% of the CPU time from rank 1") == noted
