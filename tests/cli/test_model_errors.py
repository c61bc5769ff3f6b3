from pathlib import Path

import own_models
from driving import QUICK, commbench

FILE = own_models.__file__


def test_an_error_in_the_users_code_shows_once_with_their_traceback(tmp_path):
    (tmp_path / "pieces.py").write_text("def width():\n    return int('wide')\n")
    (tmp_path / "net.py").write_text("import pieces\ndef build():\n    return pieces.width()\n")
    done = commbench("tune", "--model", tmp_path / "net.py", "--out", tmp_path / "out", code=2)
    assert done.stderr.count("invalid literal") == done.stderr.count("Traceback") == 1
    frames = [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File")]
    assert frames == [str(tmp_path / "net.py"), str(tmp_path / "pieces.py")]
    assert not list((tmp_path / "out").iterdir())


def test_an_error_on_one_rank_names_it_and_has_the_users_traceback(tmp_path):
    words = ("ddp-step", "--model", "own_models:fails_on_one_rank", "--link", "native")
    done = commbench(*words, *QUICK, "--out", tmp_path, cwd=Path(FILE).parent, code=3)
    assert "Rank 1 failed while setting up: KeyError" in done.stderr
    assert done.stderr.count("Traceback") == done.stderr.count('  File "') == 1
