"""From logs to a report, as a cluster's engineer would go."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from itertools import combinations

import duckdb
import pytest
from made_up_logs import nccl_log, osu_log

from driving import commbench, flat, rows_of

BAD = "=<b>$x$&\x07"
LABEL = "</title><script>alert(1)</script>"
HOSTS = ["n1", "n2", "n10", BAD]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "logs").mkdir()
    (folder / "logs" / "notes.txt").write_text("all fine?")
    for number, pair in enumerate(combinations(HOSTS, 2)):
        text = nccl_log("sendrecv", pair, 2 if BAD in pair else 10)
        (folder / "logs" / f"{number}.out").write_text(text)
    return folder, commbench("import", "logs", "--label", LABEL, cwd=folder)


def test_a_folder_imports_once(imported):
    folder, first = imported
    assert "6 logs into results: 6 runs with 120 results" in first.stdout
    assert "that commbench reads:\n      logs/notes.txt" in first.stderr
    again = commbench("import", cwd=folder, input=(folder / "logs" / "0.out").read_text())
    assert "left unchanged: 1 run" in flat(again.stdout)
    query = f"SELECT count(*), count(time_s), count(pin) FROM '{folder}/results/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(6 * 20 * 2, 0, 0)]


def test_what_cannot_be_imported_is_named_and_the_rest_is_kept(tmp_path):
    for name, text in {"good": nccl_log(), "osu": osu_log(), "none": "hello"}.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    words = ("import", "none", "huge", "osu", "gone", "good", "--format", "json")
    done = commbench(*words, cwd=tmp_path, code=2)
    assert len(json.loads(done.stdout)) == 20
    for cause in (
        "none: not an nccl-tests",
        "huge: it is larger",
        "give --ranks",
        "gone: No such file",
    ):
        assert cause in done.stderr


def test_diagnose_names_the_host_and_its_name_stays_text(imported):
    done = commbench("diagnose", "--format", "csv", cwd=imported[0], code=1)
    findings = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [one["kind"] for one in findings] == ["suspect-host", *["slow-pair"] * 3]
    assert json.loads(findings[0]["hosts"]) == [BAD]
    assert findings[0]["message"].startswith("'=<b>$x$&\\x07 is the likely cause")
    assert "\x07" not in done.stdout + done.stderr


def test_the_report_needs_nothing_else_and_runs_no_users_text(imported):
    folder = imported[0]
    page = (folder / commbench("report", cwd=folder).stdout.strip()).read_text()
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert all(
                text[0] == "#" or text[:5] == "data:"
                for name, text in attributes
                if name in ("src", "href")
            )

        handle_data = staticmethod(texts.append)

    Reader().feed(page)
    assert (tags.count("script"), tags.count("b"), tags.count("img")) == (1, 0, 1)
    text = "".join(texts)
    assert LABEL in text and "=<b>$x$&\\x07 is the likely cause" in text
    assert re.findall('<h2 id="(\\w+)', page) == [
        "results",
        "findings",
        "plots",
        "tables",
        "environment",
        "commands",
    ]
    assert "sendrecv_perf -b 2097152 -e 1073741824 -f 2" in text


def test_compare_takes_logs_and_a_log_that_stops_short_is_a_break(tmp_path):
    text = nccl_log()
    for name, log in {"base": text, "new": text[: text.index("   536870912")]}.items():
        commbench("import", "--out", name, cwd=tmp_path, input=log)
    rows = rows_of("compare", "base", "new", cwd=tmp_path, code=1)
    assert [row["regression"] for row in rows] == [False] * 15 + [True]
    assert {row["ratio"] for row in rows} == {1}
