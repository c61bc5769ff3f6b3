import gzip

import pytest

import commbench
from made_up_traces import job, write

FILES = [
    ("a.nsys-rep", b"NVIDIA Tegra Profiler Report 2025@1\n\x0b", "Nsight Systems report"),
    ("report1.sqlite", b"SQLite format 3\0" + bytes(99) + b"CUPTI_ACTIVITY_KIND_KERNEL", "Nsight"),
    ("sum.csv", b"Time (%),Total Time (ns),Instances,Avg (ns),Name\n", "Nsight Systems export"),
    (
        "a.json.gz",
        gzip.compress(b'{"Type":79,"CudaEvent":{"startNs":"1"}}\n'),
        "Nsight Systems export",
    ),
    ("k.csv", b'"Kind","Kernel_Name","Start_Timestamp","End_Timestamp"\n', "rocprof"),
    ("host.xplane.pb", b"\n\x05\x12", "XPlane"),
]


@pytest.mark.parametrize(("name", "content", "kind"), FILES, ids=[one[0] for one in FILES])
def test_a_known_format_is_refused_by_name(tmp_path, capsys, name, content, kind):
    (write(tmp_path / "traces", job()) / name).write_bytes(content)
    with pytest.raises(commbench.UsageError, match=f"{kind}.*, which commbench does not read"):
        commbench.import_logs(tmp_path / "traces" / name, tmp_path / "out")
    assert len(commbench.import_logs(tmp_path / "traces", tmp_path / "out")) == 1
    assert kind in " ".join(capsys.readouterr().err.split())


def test_reading_in_parallel_gives_the_same_job_and_problems(tmp_path, monkeypatch):
    folder = write(tmp_path / "traces", job(ranks=4, late=[2]))
    (alone,) = commbench.import_logs(folder, tmp_path / "a")
    (folder / "bad.trace.json").write_text('{"traceEvents": [')
    monkeypatch.setattr("commbench.host.parallel.LEAST_BYTES", 1)
    monkeypatch.setattr("commbench.host.parallel.SMALL_BYTES", 0)
    monkeypatch.setattr("commbench.host.parallel.allowed_cores", lambda: (0, 1))
    with pytest.raises(commbench.UsageError, match=r"bad\.trace\.json: the trace is cut short"):
        commbench.import_logs(folder, tmp_path / "b")
    assert commbench.summarize(tmp_path / "b").equals(commbench.summarize(alone))
