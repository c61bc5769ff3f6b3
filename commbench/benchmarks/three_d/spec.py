"""The 3d-step command: the parallel layout, and the sweep over pipeline schedules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from commbench.benchmarks.steps.spec import with_help
from commbench.benchmarks.strategies.spec import (
    RECOMPUTE,
    StrategyCase,
    StrategyPlanner,
    check_divides,
    layout_setting,
    strategy_benchmark,
)
from commbench.core.case import NO_COMM
from commbench.core.errors import NotApplicableError, UsageError
from commbench.core.models import (
    HUGGING_FACE,
    ModelProfile,
    Splitting,
    Transformer,
    known_shape,
    token_bytes,
)
from commbench.core.settings import SWITCH, integer, list_of, one_of
from commbench.text.wording import counted

INTERLEAVED = "interleaved"
SCHEDULES = ("gpipe", "1f1b", INTERLEAVED)
PIPELINE_PHASES = ("forward_s", "backward_s", "idle_s")


@dataclass(frozen=True, kw_only=True)
class ThreeDCase(StrategyCase):
    tp: int = layout_setting(integer(), "Tensor-parallel size. Default: 1.", label="TP={}").field(1)
    pp: int = layout_setting(
        integer(), "Pipeline-parallel size. Default: 2, or 1 with --tp.", label="PP={}"
    ).field(1)
    schedule: str | None = layout_setting(
        list_of(one_of(SCHEDULES, metavar="NAMES")),
        f"{', '.join(SCHEDULES)}. Default: all that fit.",
        varies_with=("interleave",),
    ).field()
    interleave: int | None = layout_setting(
        integer(), "Stages per rank in the interleaved schedule. Default: 2."
    ).field()
    microbatches: int = layout_setting(
        list_of(integer()),
        "Number of microbatches in --batch. Default: 1 to 4 times --pp.",
        label="{} microbatches",
    ).field(1)
    sequence_parallel: bool = layout_setting(
        list_of(SWITCH),
        "With --tp, shard the norms along the sequence.",
        False,
        label="sequence parallel",
    ).field()
    recompute: str = RECOMPUTE.field()

    axis = ("schedule", "interleave")
    axis_title = "schedule"

    @property
    def is_pipelined(self) -> bool:
        return self.pp > 1

    @property
    def measures_overlap(self) -> bool:
        return not self.is_pipelined

    @property
    def ideal_bubble(self) -> float | None:
        """Idle over busy time, with equal stages and transfers that take no time."""
        return (self.pp - 1) / ((self.interleave or 1) * self.microbatches) or None

    def replicas(self, world_size: int) -> int:
        return world_size // (self.tp * self.pp)

    def activation_bytes(self, model: ModelProfile) -> int:
        """The check holds one microbatch. With GPipe, the last stage holds its part of them all."""
        tokens, words = self.seq or 1, model.splitting.vocabulary
        layers_bytes = model.activation_bytes - tokens * token_bytes(0, 0, words)
        logits_bytes = 2 * 4 * tokens * words // (self.tp if known_shape(self.model) else 1)
        held_bytes = self.batch * (layers_bytes // self.pp + logits_bytes)
        microbatch_bytes = self.batch // self.microbatches * model.activation_bytes
        return min(held_bytes + microbatch_bytes, super().activation_bytes(model))

    def batch_divisor_name(self, world_size: int) -> str:
        return f"{self.replicas(world_size)} data-parallel replicas"

    def required_samples(self, is_reported: bool) -> set[str]:
        phases = {prefix + name for name in PIPELINE_PHASES for prefix in ("", NO_COMM)}
        return super().required_samples(is_reported) | (phases if self.is_pipelined else set())

    def batch_name(self, per: str = "rank") -> str:
        return super().batch_name("replica" if self.tp * self.pp > 1 else per)

    @property
    def variant(self) -> str:
        return self.schedule or "none"

    @property
    def variant_name(self) -> str:
        if (self.interleave or 1) > 1:
            return f"{self.schedule} ({self.interleave} stages per rank)"
        return self.schedule or "PP=1"


class ThreeDPlanner(StrategyPlanner[ThreeDCase]):
    # On CPUs it waits for each transfer, so an emulated link would show no more overlap.
    emulates_link = False
    needs_step = False

    def check(self) -> None:
        super().check()
        options, ranks = self.options, self.world.world_size
        name = options["model"]
        if not (isinstance(known_shape(name), Transformer) or name.startswith(HUGGING_FACE)):
            raise NotApplicableError(
                f"--model: 3d-step splits the built-in transformer (60m, tiny or gpt:...) and "
                f"Hugging Face decoders such as Llama (hf:NAME), not {name}."
            )
        options["pp"] = options["pp"] or (2 if options["tp"] is None and ranks % 2 == 0 else 1)
        tp, pp = options["tp"] or 1, options["pp"]
        if ranks % (tp * pp):
            raise UsageError(
                f"--tp {tp} with --pp {pp} needs {tp * pp} ranks or a multiple of that, and the "
                f"run has {ranks}."
            )
        if tp > 1 and options["lora"]:
            raise NotApplicableError("--lora: tensor parallelism cannot split peft's adapters.")
        if pp > 1:
            self.world.check_can_send()
        elif flag := next(filter(options.get, ThreeDCase.axis), None):
            raise UsageError(f"--{flag} needs a pipeline: give --pp 2 or more.")
        if options["interleave"] and INTERLEAVED not in (options["schedule"] or SCHEDULES):
            raise UsageError("--interleave applies only to --schedule interleaved.")

    def prepare(self) -> None:
        super().prepare()
        name, tp, splitting = self.options["model"], self.options["tp"] or 1, self.profile.splitting
        if isinstance(shape := known_shape(name), Transformer):
            divided = {"the number of heads": shape.heads, "the vocabulary size": shape.vocabulary}
            splitting = Splitting(tp_divides=divided, vocabulary=shape.vocabulary)
            self.model = self.profile = replace(self.profile, splitting=splitting)
        if obstacle := splitting.obstacle or (splitting.tp_obstacle if tp > 1 else None):
            raise NotApplicableError(f"--model: 3d-step cannot split {name}: {obstacle}.")
        for what, size in splitting.tp_divides.items():
            check_divides("--tp", tp, size, what, NotApplicableError)

    def sweeps(self, link: str) -> Iterator[Sequence[ThreeDCase]]:
        # Where a list has both, the cases without sequence parallelism still run.
        return filter(None, super().sweeps(link))

    def variants(self, case: ThreeDCase, batch: int | None) -> list[ThreeDCase]:
        if case.sequence_parallel and case.user_code:
            reason = "--sequence-parallel: a Hugging Face config has no plan for it."
            if all(self.options["sequence_parallel"]):
                raise NotApplicableError(reason)
            self.notes.append(f"{reason} It is skipped.")
            return []
        pp, layers, schedules = case.pp, self.profile.layers, self.options["schedule"]
        if pp > 1 and not self.options["microbatches"]:
            # Four per stage keep the bubble small; a CPU's steps are too slow for more than one.
            count = pp * (1 if self.world.on_cpu else 4)
            if batch:
                count = max(one for one in range(1, 4 * pp + 1) if batch % one == 0)
            case = replace(case, microbatches=count)
        case = replace(case, batch=batch or case.microbatches * case.batch)
        check_divides("--microbatches", case.microbatches, case.batch, "the batch size per replica")
        if case.sequence_parallel:
            if case.tp == 1:
                raise UsageError("--sequence-parallel needs --tp 2 or more.")
            check_divides("--sequence-parallel with --tp", case.tp, case.seq or 1, "--seq")
        if pp == 1:
            return [case]
        cases = []
        for schedule in schedules or SCHEDULES:
            chunks = (case.interleave or 2) if schedule == INTERLEAVED else 1
            one = replace(case, schedule=schedule, interleave=chunks)
            if not (problem := _schedule_problem(one, layers)):
                cases.append(one)
                if layers % (pp * chunks):
                    self.notes.append(
                        f"The {schedule} schedule's {pp * chunks} stages do not divide "
                        f"{counted(layers, 'layer')}, so they are unequal and wait longer."
                    )
            elif schedules or not cases or (case.interleave and chunks > 1):
                raise UsageError(problem)
            else:
                self.notes.append(f"{problem} It is skipped.")
        return cases

    def compute_s(self, case: ThreeDCase) -> float:
        return super().compute_s(case) * (1 + (case.ideal_bubble or 0)) / (case.tp * case.pp)


def _schedule_problem(case: ThreeDCase, layers: int) -> str | None:
    pp, count, stages = case.pp, case.microbatches, case.pp * (case.interleave or 1)
    subject = f"The {case.schedule} schedule with --pp {pp}"
    # The built-in embeddings and output layer can each be a stage.
    if stages > layers + (0 if case.user_code else 2):
        return f"{subject} has {stages} stages: too many for {counted(layers, 'layer')}."
    if case.schedule != "gpipe" and count < pp:
        return f"{subject} needs {pp} --microbatches or more, not {count}."
    if case.schedule == INTERLEAVED and count % pp:
        return f"{subject} needs a multiple of {pp} --microbatches, not {count}."
    return None


BENCHMARKS = [
    strategy_benchmark(
        name="3d-step",
        help="Time a training step under tensor, pipeline and data parallelism.",
        case=ThreeDCase,
        planner=ThreeDPlanner,
        options=with_help(
            model="60m, tiny, gpt:layers=12,hidden=768,heads=12, or a Llama-style hf:NAME.",
            batch="Batch size per data-parallel replica.",
        ),
        has_timelines=True,
    )
]
