"""The targets of the parallelism strategies, and a parameter server vs. all-reduce."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import psutil
from clusters import running
from hosts import by_hand, hosts_on_a_bridge
from observing import COMMBENCH, TIMEOUT_S, Figure, measured_rows, observe, steal, stored_rows

# Little compute for its 17 MiB of gradients, so that eight ranks fit on two cores.
SMALL_STEP = "--model gpt:layers=4,hidden=256,heads=4,vocab=2048,positions=512 --seq 16 --iters 6"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST_RATE = "250mbit"


def strategy_defaults(folder: Path) -> Iterator[Figure]:
    for command in ("fsdp-step", "3d-step", "ps-step", "embedding-step"):
        yield Figure(command, observe(command, folder).seconds, "s", most=120)


def strategy_memory(folder: Path) -> Iterator[Figure]:
    step = "--model 60m --optimizer adam --link native --iters 1 --warmup 0"
    (ddp,) = measured_rows(f"ddp-step --chunks default {step}", folder)
    (fsdp,) = measured_rows(f"fsdp-step --layers-per-group 1 {step}", folder)
    ours, theirs = (row["peak_memory_bytes"] / 2**20 for row in (fsdp, ddp))
    remark = f"{ours:.0f} vs. {theirs:.0f} MiB"
    yield Figure("60m, Adam: FSDP's memory over DDP's", 100 * ours / theirs, "%", 0, 75, remark)


def strategy_bubble(folder: Path) -> Iterator[Figure]:
    # With a small vocabulary the output layer costs nothing, so the stages are equal.
    command = "3d-step --model gpt:vocab=64 --pp 2 --microbatches 2,4 --iters 10"
    rows = {(row["microbatches"], row["schedule"]): row for row in measured_rows(command, folder)}
    for (count, schedule), row in rows.items():
        theory = row["bubble_theory"]
        name = f"bubble, {schedule}, {count} microbatches"
        yield Figure(name, row["bubble"], "", theory - 0.1, theory + 0.1, steal(row))
        if schedule == "interleaved":
            yield Figure("  over 1f1b's", row["bubble"] / rows[count, "1f1b"]["bubble"], "", most=1)


def strategy_servers(folder: Path) -> Iterator[Figure]:
    """Four workers. Each layout gives its ranks' hosts."""
    layouts = {
        "all-reduce": ("ddp-step --chunks 1M", [0, 1, 2, 3]),
        "1 server": ("ps-step --chunks 1M", [0, 1, 2, 3, 4]),
        "2 servers": ("ps-step --chunks 1M --servers 2", range(6)),
        "4 servers": ("ps-step --chunks 1M --servers 4", range(8)),
        "2 workers per host, 1 server": ("ps-step --chunks 1M", [0, 0, 1, 1, 2]),
        "2 workers per host, summed": ("ps-step --chunks 1M --host-sum", [0, 0, 1, 1, 2]),
    }
    with hosts_on_a_bridge(8, HOST_RATE, folder) as hosts:
        for number, (name, (command, places)) in enumerate(layouts.items()):
            out = folder / f"servers-{number}"
            words = f"{command} {SMALL_STEP} --out {out}".split()
            commands = by_hand([hosts[place] for place in places], *words)
            with running(commands, folder) as processes:
                psutil.wait_procs(processes, TIMEOUT_S)
            (row,) = stored_rows(out)
            remark = f"the busiest rank sends {row['sent_bytes'] / 2**20:.1f} MiB, {steal(row)}"
            yield Figure(f"{HOST_RATE} hosts, {name}", row["time_s"], "s", remark=remark)
    (row,) = measured_rows(f"ps-step --chunks 1M {SMALL_STEP} --ranks 5 --link {HOST_RATE}", folder)
    yield Figure(f"--link {HOST_RATE}, 1 server", row["time_s"], "s")


def strategy_plain_script(folder: Path) -> Iterator[Figure]:
    llama = _llama(folder / "llama", hidden=512, layers=8)
    for kind, model in (("ddp", SMOL), ("fsdp", SMOL), ("pp", SMOL), ("tp", llama)):
        script = [sys.executable, Path(__file__).with_name("plain_steps.py"), mkdtemp(dir=folder)]
        commands = [[*map(str, (*script, rank, kind, model))] for rank in range(2)]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(commands[0], env=env, stdout=subprocess.PIPE) as first:
            try:
                subprocess.run(commands[1], env=env, timeout=TIMEOUT_S, check=True)
                ours_s, plain_s = json.loads(first.communicate(timeout=TIMEOUT_S)[0])
            finally:
                first.kill()
        ratios = sorted(100 * (one / other - 1) for one, other in zip(ours_s, plain_s, strict=True))
        remark = f"{median(plain_s):.2f} s; rounds {ratios[0]:.0f}% to {ratios[-1]:.0f}%"
        yield Figure(f"{kind} step over a plain script's", median(ratios), "%", -5, 5, remark)


def strategy_large_model(folder: Path) -> Iterator[Figure]:
    """With Adam, the unsharded state is 16 bytes per parameter. The cap is on address space."""
    model, cap_bytes = _llama(folder / "large", hidden=1024, layers=24, tied=True), 4 * 10**9
    words = f"fsdp-step --model hf:{model} --seq 8 --ranks 8 --layers-per-group 1 --optimizer adam"
    sampling = "--iters 1 --warmup 0 --timeout 600 --out capped"
    command = ["prlimit", f"--as={cap_bytes}", COMMBENCH, *words.split(), *sampling.split()]
    subprocess.run(command, cwd=folder, check=True, timeout=TIMEOUT_S, capture_output=True)
    (row,) = stored_rows(folder / "capped")
    remark = f"{row['status']}, checked against {row['checked_against']}"
    state = 16 * row["params"] / cap_bytes
    yield Figure("unsharded state over each rank's cap", state, "x", least=1, remark=remark)
    yield Figure("  peak memory over the cap", row["peak_memory_bytes"] / cap_bytes, "x", most=1)


def _llama(folder: Path, hidden: int, layers: int, tied: bool = False) -> str:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": 11 * hidden // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": hidden // 256,
        "vocab_size": 4096,
        "tie_word_embeddings": tied,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


STRATEGIES = (
    *(strategy_defaults, strategy_memory, strategy_bubble, strategy_servers),
    *(strategy_plain_script, strategy_large_model),
)
