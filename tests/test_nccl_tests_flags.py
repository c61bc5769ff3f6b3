import pytest

from commbench import UsageError
from commbench.cli.main import commands


def ours(line):
    words = line.split()
    return " ".join(commands()[words[0]].for_typer(words)[1:])


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("allreduce -b 8 -e 128M -f 2 -g 1", "--sizes=8..128M:x2 --chunks=none"),
        ("allreduce --minbytes=1M --maxbytes 4M --chunks 1M", "--chunks 1M --sizes=1M..4M:+1M"),
        ("reduce -e64M -i 16M -r 1", "--root=1 --sizes=32M..64M:+16M --chunks=none"),
        (
            "reduce -n 20 --warmup_iters 5 -d half -o max",
            "--iters=20 --warmup=5 --dtype=half --op=max",
        ),
        ("allgather -o sum -r 0 -c 1", ""),
        ("allreduce --label -b --timeout 9", "--label -b --timeout 9"),
    ],
)
def test_its_flags_become_ours(theirs, expected):
    assert ours(theirs) == expected


@pytest.mark.parametrize(
    ("theirs", "advice"),
    [
        ("-g 8", "Use --ranks 8"),
        ("--blocking 1", "Use --mode isolated"),
        ("-d all", "give one value"),
        ("-b 8 --sizes 1M", "not both"),
        ("-e", "needs a value"),
    ],
)
def test_the_others_say_what_to_use(theirs, advice):
    with pytest.raises(UsageError, match=advice):
        ours(f"allreduce {theirs}")
