import gzip
from dataclasses import replace

from made_up_logs import nccl_log

import commbench
from commbench.importers import importing
from commbench.importers.importer import FreshResult, Importer, Reading
from made_up import imported


def test_a_binary_format_needs_only_its_importer(tmp_path, monkeypatch):
    def read(content, hints):
        (run,) = imported(nccl_log())
        run = replace(run, command=content.data.hex())
        return Reading([FreshResult(run, frozenset(), content.written_at)])

    binary = Importer("dump", 100, lambda start: start[0] == 0x80, read, lambda own, *rest: own)
    monkeypatch.setattr(importing, "IMPORTERS", [binary, *importing.IMPORTERS])
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"\x80\x00\xff\r\n"))
    (run,) = commbench.import_logs(tmp_path / "a.gz", tmp_path / "out")
    assert run.command == "8000ff0d0a"
