"""`profile` and `tune` leave the job's files, training and processes intact."""

import gzip
import json
import random
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from driving import COMMBENCH, commbench, flat, start_ranks, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
SCRIPTS = Path(__file__).parent / "jobs"
SHORT = ("--skip", 2, "--steps", 2)
PROFILE = (*COMMBENCH, "profile", *SHORT)
TRAINING = """
import itertools, os, pathlib, signal, subprocess, sys, threading, time, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1)
def steps(count=10**6):
    for step in range(1, count + 1):
        (weight * 2).sum().backward()
        optimizer.step()
        time.sleep(0.02)
        yield step
"""


def script(text):
    return "--", sys.executable, "-c", TRAINING + text


@pytest.mark.parametrize("seed", range(3))
def test_no_file_is_cut_short_whenever_the_job_is_stopped(tmp_path, seed):
    steps = random.Random(seed).randint(2, 9)
    words = ("--skip", 2, "--steps", steps, "--", sys.executable, SCRIPTS / "writing.py", seed)
    done = commbench("profile", *words, cwd=tmp_path)
    files = list(tmp_path.glob("*.bin"))
    assert {path.name.partition("-")[0] for path in files} >= {
        *("thread", "daemon", "executor", "queue", "polling"),
        *("fork", "program", "detached"),
    }
    assert [path.name for path in files if not path.read_bytes().endswith(b"\0end")] == []
    assert "Waiting for" in done.stderr and "incomplete" not in done.stderr


def test_a_write_that_stalls_is_named_when_the_user_stops_waiting(started, tmp_path):
    text = """
def save():
    with open("model.pt", "wb", buffering=0) as file:
        file.write(b"\\0half")
        time.sleep(170)
for step in steps():
    if step == 3:
        threading.Thread(target=save, name="saver").start()
"""
    process = started.start([*PROFILE, *script(text)], cwd=tmp_path)
    wait_until(lambda: "Waiting for" in started.errors())
    process.send_signal(signal.SIGINT)
    (done,) = started.ended()
    assert done.returncode == 130
    assert f"{tmp_path}/model.pt open for writing, which may be incomplete" in flat(done.stderr)
    assert len(list(tmp_path.glob("results/traces/*/rank-0.json.gz"))) == 1


@pytest.fixture
def temporary():
    """Short enough for the path of a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_stopping_runs_no_handler_and_leaves_nothing_but_data(tmp_path, temporary):
    text = """
import atexit, gzip, shutil, tempfile, zipfile
from multiprocessing import shared_memory
memory = shared_memory.SharedMemory(create=True, size=4096)
torch.multiprocessing.set_sharing_strategy("file_system")
shared = torch.ones(9).share_memory_()
loader = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
folder, file = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile(buffering=0)
empty, scratch, outputs = tempfile.mkdtemp(), tempfile.mkdtemp(), tempfile.mkdtemp(prefix="out")
atexit.register(shutil.rmtree, scratch)
for one in (folder.name, scratch, outputs):
    pathlib.Path(one, "data").write_text("data")
name = shared.untyped_storage()._share_filename_cpu_()[1].decode()
pathlib.Path("memory").write_text(f"{memory.name} {name}")
save = lambda *_: pathlib.Path("saved").touch()
atexit.register(save)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, save)
piped = subprocess.Popen("gzip > piped.gz", shell=True, stdin=subprocess.PIPE, text=True).stdin
log, packed, archive = open("log", "w"), gzip.open("log.gz", "wt"), zipfile.ZipFile("a.zip", "w")
try:
    for step in steps():
        next(loader)
        print(step, file=piped)
        print(step, file=log), print(step, file=packed), archive.writestr(str(step), "")
finally:
    save()
"""
    shell = 'trap "touch cleaned" EXIT; trap "touch saved" TERM; "$@"; touch saved'
    launcher = ("--", "bash", "-c", shell, "bash", sys.executable, SCRIPTS / "allocating.py")
    env = {"TMPDIR": temporary, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    done = commbench("profile", *SHORT, *launcher, *script(text)[1:], cwd=tmp_path, env=env)
    assert (tmp_path / "cleaned").exists() and (tmp_path / "released").exists()
    assert not (tmp_path / "saved").exists()
    names = (tmp_path / "memory").read_text().split()
    assert [name for name in names if Path("/dev/shm", name.lstrip("/")).exists()] == []
    (outputs,) = temporary.iterdir()
    assert (outputs / "data").exists() and str(outputs) in done.stderr
    assert (tmp_path / "log").read_text() == "1\n2\n3\n"
    for name in ("log.gz", "piped.gz"):
        assert gzip.decompress((tmp_path / name).read_bytes()) == b"1\n2\n3\n"
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.namelist() == ["1", "2", "3"]
    assert "Warning" not in done.stderr and "incomplete" not in done.stderr


def test_keep_running_passes_a_signal_on_through_a_shell_and_waits(started, tmp_path):
    text = """
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
for step in steps():
    pathlib.Path("training").touch()
    if told:
        break
time.sleep(1)
subprocess.Popen("while [ ! -e go ]; do sleep 0.05; done; touch uploaded", shell=True)
pathlib.Path("saved").touch()
"""
    shell = ("--", "sh", "-c", '"$@"; true', "sh", *script(text)[1:])
    process = started.start([*PROFILE, "--keep-running", *shell], cwd=tmp_path)
    wait_until((tmp_path / "training").exists)
    started.family()
    process.terminate()
    assert process.wait(60) == 130 and (tmp_path / "saved").exists()
    (tmp_path / "go").touch()
    wait_until((tmp_path / "uploaded").exists)


def test_keep_running_outlasts_the_timeout(tmp_path):
    job = ("--", "sh", "-c", "sleep 3; touch done")
    done = commbench("profile", "--keep-running", "--timeout", 1, *job, cwd=tmp_path, code=3)
    assert (tmp_path / "done").exists() and "The job goes on" in flat(done.stderr)


def test_keep_running_says_so_if_its_folder_is_removed(tmp_path):
    job = ("--", "sh", "-c", "rm -r results; touch done")
    done = commbench("profile", "--keep-running", *job, cwd=tmp_path, code=3)
    assert (tmp_path / "done").exists() and "results was removed" in done.stderr


def test_an_error_in_the_hook_switches_it_off_and_the_job_goes_on(tmp_path):
    text = """
torch.profiler.profile.export_chrome_trace = lambda *_: 1 / 0
print(*steps(9), torch.autograd._profiler_enabled())
"""
    done = commbench("profile", *SHORT, "--keep-running", *script(text), cwd=tmp_path, code=3)
    assert done.stdout == "1 2 3 4 5 6 7 8 9 False\n"
    assert "commbench failed inside rank 0" in done.stderr


def test_unusual_optimizers_are_traced_and_no_secret_is_written(tmp_path):
    text = """
from torch.profiler._utils import _init_for_cuda_graphs
with torch.profiler.profile():
    pass
weights = [torch.zeros(9, requires_grad=True) for _ in range(3)]
for one in weights:
    own = torch.optim.SGD([{"params": []}, {"params": [one]}], lr=1)
    one.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
for step in itertools.count(1):
    _init_for_cuda_graphs()
    print("step", step)
    with torch.profiler.record_function(f"load {os.environ['NCCL_X']} {os.environ['HF_TOKEN']}"):
        sum(weights).sum().backward()
"""
    variables = (
        "--",
        "HF_TOKEN=Hunter2Hunter2",
        "NCCL_X=https://me:Hunter3@host",
        "NCCL_ALGO=Ring",
    )
    words = ("profile", *SHORT, "--format", "json", *variables, *script(text)[1:])
    done = commbench(*words, cwd=tmp_path)
    assert json.loads(done.stdout)[0]["steps"] == 2
    # The first backward pass is counted with the second.
    assert "step 5" in done.stderr and "step 6" not in done.stderr
    (trace,) = tmp_path.glob("results/traces/*/*")
    text = gzip.decompress(trace.read_bytes()).decode()
    environment = json.loads(text)["commbench"]["rank"]["environment"]
    assert (environment["NCCL_ALGO"], environment["NCCL_X"]) == ("Ring", "hidden")
    assert "load https://***@host ***" in text
    assert "Hunter" not in text + done.stdout + done.stderr and "/tmp/" not in text


@pytest.mark.parametrize("words", [["TOKEN=Hunter2"], ["TOKEN=Hunter2 python train.py"]])
def test_a_command_that_cannot_run_is_not_echoed(tmp_path, words):
    done = commbench("profile", "--", *words, cwd=tmp_path, code=2)
    assert "only sets variables" in done.stderr and "Hunter" not in done.stderr


def start_gan(started, folder, mode, *before):
    words = [*before, sys.executable, SCRIPTS / "gan.py", mode]
    folder.mkdir()
    start_ranks(started, lambda rank: words, folder)


def test_tune_leaves_the_training_of_a_gan_unchanged(started, tmp_path):
    start_gan(started, tmp_path / "alone", "plain")
    tune = (*COMMBENCH, "tune", *SHORT, "--iters", 2, "--")
    start_gan(started, tmp_path / "tuned", "plain", *tune)
    outcomes = started.ended(150)
    assert [done.returncode for done in outcomes] == [0] * 4, outcomes[2].stderr
    alone, *tuned = (
        (tmp_path / name).read_text().splitlines() for name in ("alone/0", "tuned/0", "tuned/1")
    )
    assert len(tuned[0]) > 30 and tuned[0] == tuned[1] == alone[: len(tuned[0])]


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("pending", "still waits for its backward pass"),
        ("unequal", "parameters already differ"),
        ("kept", "keeps references to gradients"),
    ],
)
def test_tune_refuses_a_job_that_it_might_harm(started, tmp_path, mode, reason):
    start_gan(started, tmp_path / "job", mode, *COMMBENCH, "tune", *SHORT, "--")
    for done in started.ended(150):
        assert done.returncode == 2 and reason in done.stderr, done.stderr
