"""Every flag, declared once, so that it means the same on each command that has it."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from commbench.core.collectives import DTYPES, OPS
from commbench.core.knobs import OPTIMIZER_STATES, SCHEDULES
from commbench.core.models import MODELS, OTHER_FORMS
from commbench.planning.suite_file import shipped_suites

FORMATS = ("table", "json", "csv", "markdown")
_KNOBS = "DDP's other settings (ddp-step sweeps a list)"
_LAYOUT = "How to split the step (most take a list)"
_UNSAID = "For logs that do not say"
_COMPARING = "What to compare"
_WHAT, _WHERE, _SAMPLING, _OUTPUT = "What to measure", "Where", "Sampling", "Output"


def flag(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar or "", rich_help_panel=panel, show_default=False
    )


Sizes = Annotated[
    str | None,
    flag(
        _WHAT,
        "SIZES",
        "Message sizes: 4K,1.5M or 1M..256M (doubling), 1M..256M:x4, 1M..8M:+1M. "
        "Default: 1M..256M, or 64M with --overlap.",
    ),
]
Chunks = Annotated[
    str | None,
    flag(
        _WHAT,
        "SIZES",
        "Chunk sizes, each tried on every message it fits; none is the whole message. "
        "Default: every message whole, then a sweep of the largest.",
    ),
]
Caps = Annotated[
    str | None,
    flag(
        _WHAT,
        "SIZES",
        "Bucket caps, as in 0,1M..64M:x4,default. 0 is one bucket per tensor, none a single "
        "bucket, default PyTorch's own, 1M/8M/32M uneven caps. Default: a sweep from 0 to a "
        "single bucket.",
    ),
]
MoreCaps = Annotated[
    str | None,
    flag(_WHAT, "SIZES", "Bucket caps to time beside tune's own picks, as in 5M,100M."),
]
Dtype = Annotated[str | None, flag(_WHAT, "TYPE", f"{', '.join(DTYPES)}. Default: float32.")]
Op = Annotated[str | None, flag(_WHAT, "NAME", f"Reduction: {', '.join(OPS)}. Default: sum.")]
Root = Annotated[
    int | None,
    flag(_WHAT, "RANK", "The root's place among the ranks, or in its group. Default: 0."),
]
Algo = Annotated[
    str | None,
    flag(
        _WHAT,
        "NAMES",
        "native (default), the library's own; ring, over sends and receives, pipelined by "
        "--chunks; or native,ring.",
    ),
]
Groups = Annotated[
    str | None,
    flag(
        _WHAT,
        "GROUPS",
        "Run in all groups at once, and report each: intra-node, inter-node, a number of ranks "
        "a group, all (default), or a list.",
    ),
]
Mode = Annotated[
    str | None,
    flag(
        _WHAT,
        "NAME",
        "isolated (default): one operation after a barrier. back-to-back: the mean of a run "
        "of them, as in nccl-tests.",
    ),
]
Overlap = Annotated[
    bool,
    flag(
        _WHAT,
        None,
        "Let fixed compute work produce the chunks, send each when ready, and measure how much "
        "of the transfer is hidden.",
        "--overlap",
    ),
]
Compute = Annotated[
    str | None,
    flag(
        _WHAT,
        "WORK",
        "The work of --overlap: 50ms, 4gflop, or a multiple of the whole message's transfer "
        "time. Default: 1x.",
    ),
]
Model = Annotated[
    str | None, flag(_WHAT, "NAME", f"{', '.join(MODELS)}, {OTHER_FORMS}. Default: 60m.")
]
Batch = Annotated[int | None, flag(_WHAT, "N", "Samples a rank. Default: suits the device.")]
ReplicaBatch = Annotated[
    int | None, flag(_WHAT, "N", "Samples a replica, which --tp x --pp ranks work on together.")
]
GlobalBatch = Annotated[
    int | None, flag(_WHAT, "N", "Samples over all ranks and accumulated passes.")
]
Seq = Annotated[
    int | None, flag(_WHAT, "N", "Tokens a sample. Default: 128; 1024 for 60m on a GPU.")
]
Precision = Annotated[
    str | None, flag(_WHAT, "TYPE", "fp32 (default), or bf16 or fp16 under autocast.")
]

Accumulate = Annotated[
    str | None, flag(_KNOBS, "N", "Passes a step, all but the last under no_sync. Default: 1.")
]
Compress = Annotated[
    str | None, flag(_KNOBS, "NAME", "none (default), fp16, bf16, powersgd or powersgd:RANK.")
]
Optimizer = Annotated[
    str | None, flag(_WHAT, "NAME", f"{', '.join(OPTIMIZER_STATES)}. Default: sgd.")
]
BucketView = Annotated[
    str | None, flag(_KNOBS, "[on|off]", "gradient_as_bucket_view. Default: off.")
]
StaticGraph = Annotated[str | None, flag(_KNOBS, "[on|off]", "static_graph. Default: off.")]
FindUnused = Annotated[
    str | None,
    flag(_KNOBS, "[on|off]", "find_unused_parameters. Default: on if the model needs it."),
]

TransformerModel = Annotated[
    str | None, flag(_WHAT, "NAME", "60m (default), tiny or gpt:layers=12,hidden=768,heads=12.")
]
ShardPrecision = Annotated[
    str | None,
    flag(_WHAT, "TYPE", "fp32 (default), or bf16 or fp16 to gather, compute and reduce in."),
]
LayersPerGroup = Annotated[
    str | None,
    flag(
        _LAYOUT,
        "N",
        "Layers gathered and reduced together, or all. Default: 1,4; on GPUs 1,2,4,8,all.",
    ),
]
Zero = Annotated[
    str | None,
    flag(_LAYOUT, "2|3", "3 (default) reshards after forward; 2 keeps the weights gathered."),
]
ShardSize = Annotated[
    str | None,
    flag(_LAYOUT, "N", "Shard within groups of N ranks, and replicate across them. Default: all."),
]
Offload = Annotated[
    str | None, flag(_LAYOUT, "[on|off]", "Keep shards and the optimizer on the CPU.")
]
Recompute = Annotated[
    str | None,
    flag(_LAYOUT, "[full|none]", "Recompute each layer's activations in the backward pass."),
]
Tp = Annotated[int | None, flag(_LAYOUT, "N", "Ranks that split each layer. Default: 1.")]
Pp = Annotated[int | None, flag(_LAYOUT, "N", "Ranks in a pipeline. Default: 2, or 1 beside --tp.")]
Schedule = Annotated[
    str | None, flag(_LAYOUT, "NAMES", f"{', '.join(SCHEDULES)}. Default: all that fit.")
]
Interleave = Annotated[
    int | None, flag(_LAYOUT, "N", "Stages a rank in the interleaved schedule. Default: 2.")
]
Microbatches = Annotated[
    str | None,
    flag(_LAYOUT, "N", "Parts of --batch. Default: 1 to 4 for each rank of the pipeline."),
]
SequenceParallel = Annotated[
    str | None, flag(_LAYOUT, "[on|off]", "With --tp, split the norms along the sequence.")
]
Servers = Annotated[
    str | None, flag(_LAYOUT, "N", "The last N ranks are servers, the rest workers. Default: 1.")
]
HostSum = Annotated[
    str | None,
    flag(_LAYOUT, "[on|off]", "A host's workers sum their gradients, and one pushes and pulls."),
]
PushedChunks = Annotated[
    str | None,
    flag(
        _WHAT,
        "SIZES",
        "Sizes of the gradient chunks; none is one chunk a server. Default: one size, and none.",
    ),
]
Sharding = Annotated[
    str | None,
    flag(
        _LAYOUT,
        "NAMES",
        "table (all-to-all), or row (reduce-scatter and all-gather). Default: both.",
    ),
]
ForwardOnly = Annotated[str | None, flag(_LAYOUT, "[on|off]", "Inference: no backward pass.")]
Tables = Annotated[
    int | None, flag(_WHAT, "N", "Embedding tables. Default: 26, or one a rank if that is more.")
]
Rows = Annotated[int | None, flag(_WHAT, "N", "Rows a table. Default: 20000.")]
Dim = Annotated[int | None, flag(_WHAT, "N", "Values a row. Default: 64.")]
Lookups = Annotated[
    int | None, flag(_WHAT, "N", "Rows summed for a sample in each table. Default: 2.")
]
Link = Annotated[
    str | None,
    flag(
        _WHERE,
        "LINKS",
        "native, an emulated rate such as 2.5gbit, or a list. Default: native; where CPUs "
        "can overlap, under Linux, native,2.5gbit.",
    ),
]
Ranks = Annotated[
    str | None,
    flag(
        _WHERE,
        "N",
        "Local processes, or a list such as 2,4,8. Default: one a GPU if there are several, else "
        "2. A launcher sets the number itself.",
    ),
]
Launcher = Annotated[
    str | None,
    flag(
        _WHERE,
        "NAME",
        "auto (default) joins a job of torchrun, mpirun, srun or env (RANK and WORLD_SIZE); "
        "none always starts local ranks.",
    ),
]
Backend = Annotated[
    str | None,
    flag(
        _WHERE,
        "NAME",
        "gloo or nccl; for collectives also mpi or jax. Default: nccl if each rank has a GPU.",
    ),
]
Device = Annotated[str | None, flag(_WHERE, "NAME", "cpu or cuda. Default: follows the backend.")]
Pin = Annotated[
    bool | None,
    flag(
        _WHERE,
        None,
        "Give each rank its own cores and the batch scheduling policy. Default: on for CPU ranks.",
        "--pin/--no-pin",
    ),
]
Threads = Annotated[int | None, flag(_WHERE, "N", "Compute threads a rank. Default: 1.")]

Iters = Annotated[
    int | None,
    flag(_SAMPLING, "N", "Samples a case. Default: until within 2%, or a time budget is spent."),
]
Warmup = Annotated[
    int | None, flag(_SAMPLING, "N", "Untimed rounds first. Default: up to 10, as time allows.")
]
Launches = Annotated[
    int | None,
    flag(_SAMPLING, "N", "Measure on new processes so many times; use 5 for compare. Default: 1."),
]
Timeout = Annotated[
    float | None,
    flag(_SAMPLING, "SECONDS", "Fail after this long without progress. Default: 120."),
]

ResultFolder = Annotated[str, flag(_OUTPUT, "FOLDER", "Where to save the run. Default: results.")]
PlotFolder = Annotated[
    str | None, flag(_OUTPUT, "FOLDER", "Where to write. Default: plots/ beside the results.")
]
Format = Annotated[
    str, flag(_OUTPUT, "NAME", "table (default), json, csv or markdown.", "--format")
]
Image = Annotated[str, flag(_OUTPUT, "NAME", "png (default), svg or pdf.")]
Label = Annotated[str | None, flag(_OUTPUT, "TEXT", "A name for the run.")]
Expect = Annotated[
    str | None,
    flag(_OUTPUT, "RATE", "Show bus bandwidth as a share of this rate, as in 200gbit or 25GB/s."),
]
Resume = Annotated[
    bool,
    flag(
        _WHAT, None, "Finish the suite's latest pass in --out; repeat no finished case.", "--resume"
    ),
]
SuiteSizes = Annotated[str | None, flag(_WHAT, "SIZES", "Message sizes, as in 1M..16M.")]
SuiteChunks = Annotated[str | None, flag(_WHAT, "SIZES", "Chunk sizes or bucket caps.")]
SuiteName = Annotated[
    str,
    typer.Argument(
        help=f"A TOML file, or a shipped suite: {', '.join(shipped_suites())}.",
        metavar="SUITE",
        show_default=False,
    ),
]
Trace = Annotated[
    bool,
    flag(_OUTPUT, None, "Also write each rank's timeline as a trace for Perfetto.", "--trace"),
]
DryRun = Annotated[
    bool, flag(_OUTPUT, None, "List the cases and their memory; measure nothing.", "--dry-run")
]
Verbose = Annotated[
    bool, flag(_OUTPUT, None, "Let the ranks' own output through, as NCCL_DEBUG's.", "--verbose")
]
Paths = Annotated[
    list[str] | None,
    typer.Argument(
        help="Result files or folders. Default: results.",
        metavar="RESULTS",
        show_default=False,
    ),
]
Base = Annotated[
    str, typer.Argument(help="A result file or folder.", metavar="BASE", show_default=False)
]
New = Annotated[
    str | None,
    typer.Argument(
        help="Another. With --across it can be left out, to compare within BASE.",
        metavar="NEW",
        show_default=False,
    ),
]
Across = Annotated[
    list[str] | None,
    flag(
        _COMPARING,
        "KEYS",
        "Match cases that differ in this setting, or these: link, backend, algo, mode, ranks, "
        "dtype, env and others.",
    ),
]
Threshold = Annotated[
    str, flag(_COMPARING, "SHARE", "The least change in time that counts. Default: 5%.")
]
Between = Annotated[
    str | None,
    flag(
        _WHAT,
        "NAME",
        "hosts (the first rank of each) or ranks. Default: hosts, if there are several.",
    ),
]
PairSizes = Annotated[
    str | None,
    flag(_WHAT, "SIZES", "One for latency, one for bandwidth. Default: 8,16M; on GPUs 8,256M."),
]
ShowFormat = Annotated[
    str, flag(_OUTPUT, "NAME", "table (default), json, csv, markdown or nccl-tests.", "--format")
]
ExpectOfPairs = Annotated[
    str | None,
    flag(_COMPARING, "RATE", "A pair under 70% of this rate is slow too, as in 200gbit or 25GB/s."),
]
ReportFile = Annotated[
    str | None,
    flag(_OUTPUT, "FILE", "A .html file, or a folder. Default: report.html beside the results."),
]
Logs = Annotated[
    list[str] | None,
    typer.Argument(
        help="Log files or folders of them; - or nothing reads standard input.",
        metavar="LOG...",
        show_default=False,
    ),
]
LogCollective = Annotated[
    str | None, flag(_UNSAID, "NAME", "The collective, which older nccl-tests do not print.")
]
LogRanks = Annotated[
    int | None, flag(_UNSAID, "N", "The number of ranks, which OSU does not print.")
]
