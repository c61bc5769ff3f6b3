from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commbench
from commbench import UsageError
from commbench.jobs.parquet import job_table
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from driving import flat
from made_up_traces import BUCKET_ELEMENTS, job, write

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (made,) = commbench.import_logs(write(folder / "traces", job(late=[1])), folder)
    return made


def ms(row, *keys):
    return [float(f"{1e3 * row[f'{key}_s']:.3g}") for key in keys]


def test_a_job_reads_back_with_its_calls_and_groups(stored):
    (read,) = commbench.load(stored.path)
    assert job_table(read).equals(job_table(stored))
    assert summary_rows([read]) == summary_rows([stored])
    calls = read.records[1].calls
    assert [(one.step, one.operation) for one in calls] == [(n // 2, "allreduce") for n in range(6)]
    assert {(one.elements, one.group.name, one.group.members) for one in calls} == {
        (BUCKET_ELEMENTS, "0", (0, 1))
    }


def test_the_documented_query_gives_each_ranks_time_in_collectives(stored):
    page = (ROOT / "docs/results.md").read_text()
    (query,) = (part.split("```")[0] for part in page.split("```sql") if "unnest(job_calls" in part)
    rows = duckdb.sql(query.replace("results/", f"{stored.path.parent}/")).fetchall()
    # Rank 0's first call of a step waits 20 ms for rank 1. Its second starts when that ends.
    assert [(*names, round(1e3 * float(time_s))) for _, *names, time_s in rows] == [
        (0, "allreduce", 6, 3 * 31),
        (1, "allreduce", 6, 3 * 6),
    ]


def test_a_job_that_lost_a_rank_is_damaged(stored, tmp_path):
    pq.write_table(pq.read_table(stored.path).slice(0, 1), tmp_path / "cut.parquet")
    with pytest.raises(UsageError, match="ranks are missing"):
        commbench.load(tmp_path / "cut.parquet")


@settings(max_examples=40)
@given(st.data())
def test_a_job_with_an_emptied_column_is_refused_or_still_shows(stored, tmp_path_factory, data):
    table, path = pq.read_table(stored.path), tmp_path_factory.mktemp("emptied") / "a.parquet"
    index = data.draw(st.integers(0, table.num_columns - 1))
    field = table.field(index)
    empty = [] if pa.types.is_list(field.type) and data.draw(st.booleans()) else None
    pq.write_table(table.set_column(index, field, pa.array([empty] * len(table), field.type)), path)
    try:
        (read,) = commbench.load(path)
    except UsageError as error:
        assert "a.parquet" in str(error)
    else:
        assert run_lines(read, verbose=True) and summary_rows([read])


def test_a_job_of_format_8_shows_the_figures_that_its_release_printed():
    (old,) = commbench.load(FIXTURES / "format-8-profile.parquet")
    rows = summary_rows([old])
    first, late = (row for row in rows if row["scope"] == "rank")
    assert ms(first, "time", "compute", "comm", "wait", "exposed") == [71.1, 2.46, 67, 42.4, 66.6]
    assert (ms(late, "late"), first["link"], first["steps"]) == ([51.6], "100mbit", 3)
    call = next(row for row in rows if row["scope"] == "collective")
    assert (call["calls"], ms(call, "time", "wait", "transfer")) == (6, [37.4, 23.9, 12.3])
    assert [row["bucket_cap_mb"] for row in rows if row["in_use"]] == [0.1]
    assert commbench.diagnose(old)["ranks"].tolist() == [(1,)]


def test_a_tuned_job_of_format_8_opens_whole():
    (old,) = commbench.load(FIXTURES / "format-8-tune-job.parquet")
    rows = summary_rows([old])
    assert [(row["scope"], row["samples"]) for row in rows] == [("job", 6)] * 4
    assert "A step takes 24.8 ms with PyTorch's default" in flat("\n".join(run_lines(old)))


def test_a_job_and_a_snapshot_of_format_9_show_what_their_release_printed():
    (profiled,) = commbench.load(FIXTURES / "format-9-profile.parquet")
    ranks = [row for row in summary_rows([profiled]) if row["scope"] == "rank"]
    assert [ms(row, "time", "comm") for row in ranks[:2]] == [[46.4, 29.5], [47.8, 31.0]]
    (finding,) = commbench.diagnose(FIXTURES / "format-9-snapshot.parquet").to_dict("records")
    assert (finding["kind"], finding["ranks"]) == ("stuck-rank", (3,))
    assert "stopped in step 8, in `fetch_batch` (train.py:24)" in finding["message"]
