import csv
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.analysis.summary import summary_rows
from commbench.core.case import Facts
from commbench.render.export import as_csv, as_json, as_markdown
from commbench.render.run_tables import run_lines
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
    assert max(map(len, run_lines(made))) <= 80


def test_every_emulated_row_is_marked():
    lines = run_lines(run(step([2.0] * 6, MIB, link="1gbit"), result([1.0] * 6, link="1gbit")))
    rows = [line for line in lines if line.startswith("1gbit")]
    assert len(rows) == 4 and all(row.startswith("1gbit*") for row in rows)
    assert "* marks an emulated link" in "".join(lines)


def test_a_transfer_that_beats_its_emulated_rate_is_explained():
    def text(time_s):
        return " ".join(run_lines(run(result([time_s] * 6, size=125_000, link="1gbit"))))

    assert "faster than 1gbit" in text(0.0005)
    assert "faster than 1gbit" not in text(0.001)


def test_an_overlap_that_is_noise_says_so():
    text = " ".join(run_lines(run(step([1.1, 1.2, 1.5, 1.5, 1.9, 2.0], MIB))))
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
