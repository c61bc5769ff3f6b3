"""Detects from the environment whether torchrun, mpirun or srun started this process."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from commbench.core.errors import UsageError, check_range, choose

LOOPBACK = "127.0.0.1"
# Below the ephemeral ports, and below torchrun's 29400 and 29500.
DERIVED_PORTS = range(20000, 29000)
# Slurm numbers its batch and interactive steps from the top of the range.
_SLURM_OWN_STEPS = 0xFFFFFFF0
# Set by launchers that commbench cannot join, or by wrappers that set too little.
_OTHER_RANKS = (
    *("PMI_RANK", "PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "MPIRUN_RANK", "MPI_RANKID"),
    *("JSM_NAMESPACE_RANK", "FLUX_TASK_RANK", "ALPS_APP_PE", "LOCAL_RANK"),
)

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Launcher:
    """This process's rank in its job, and the address at which rank 0 listens."""

    name: str
    rank: int
    size: int
    # Whether it is the lowest rank on its host. Also true if the launcher does not say.
    first_on_host: bool
    # Used to reject ranks of another job that connect to the same port.
    job: str
    # Tried in order.
    addresses: tuple[str, ...]
    port: int
    loopback_only: bool
    # How its user gives every rank a variable.
    export: str = "export {}=..."

    @property
    def merges_output(self) -> bool:
        return self.name in ("srun", "mpirun")

    def setting(self, variable: str) -> str:
        """How this launcher's user sets MASTER_ADDR or MASTER_PORT."""
        if self.name == "torchrun":
            flag = variable.lower().replace("_", "-")
            return f"torchrun --{flag}, or --rdzv-endpoint with c10d"
        return self.export.format(variable)

    def check_ranks(self, asked: int | None) -> None:
        if asked is not None and asked != self.size:
            raise UsageError(
                f"--ranks {asked} conflicts with {self._described}, which started {self.size}. "
                "Omit --ranks, or add --launcher none to start local ranks from this process."
            )
        if asked is None and self.size == 1:
            more = _MORE_RANKS.get(self.name, "raise WORLD_SIZE")
            raise UsageError(
                f"This job has a single rank according to {self._described}, so nothing would be "
                f"sent. "
                f"To start more, {more}. --ranks 1 runs it as it is, and --launcher none "
                "starts local ranks."
            )

    @property
    def _described(self) -> str:
        return "the launcher that set WORLD_SIZE" if self.name == "env" else self.name


_MORE_RANKS = {
    "torchrun": "raise --nproc-per-node, or give every node the same --nnodes and --master-addr",
    "srun": "use --ntasks or --ntasks-per-node",
    "mpirun": "use -np",
}


def find_launcher(choice: str | None, environment: Environment = os.environ) -> Launcher | None:
    """If launchers are nested, all values come from the innermost."""
    name = choose("--launcher", choice or "auto", ("auto", "none", *_READERS))
    if name == "none":
        return None
    readers = _READERS.values() if name == "auto" else [_READERS[name]]
    launcher = next(filter(None, (read(environment) for read in readers)), None)
    if launcher is None and name != "auto":
        raise UsageError(f"--launcher {name}: its variables are not set for this process.")
    if launcher is None and (variable := _other_rank_variable(environment)):
        raise UsageError(
            f"{variable} is set, so a launcher seems to have started this process, but commbench "
            "cannot join it. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each rank. Or "
            "add --launcher none, and every process starts local ranks of its own."
        )
    return launcher


def _other_rank_variable(environment: Environment) -> str | None:
    # Slurm can set PMI's variables for an interactive shell too.
    in_shell = "SLURM_STEP_ID" in environment
    names = [name for name in _OTHER_RANKS if not (in_shell and name.startswith("PMI"))]
    names += ["RANK"] if "MASTER_ADDR" in environment else []
    return next((name for name in names if environment.get(name)), None)


def _torchrun(environment: Environment) -> Launcher | None:
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    rank, size = _place(environment, "RANK", "WORLD_SIZE")
    port = _port(environment)
    if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun itself listens there.
        port = _derived_port(str(port))
    one_host = environment.get("LOCAL_WORLD_SIZE") == str(size)
    address = LOOPBACK if one_host else _required(environment, "MASTER_ADDR")
    first = environment.get("LOCAL_RANK", "0") == "0"
    return Launcher("torchrun", rank, size, first, "", (address,), port, one_host)


def _open_mpi(environment: Environment) -> Launcher | None:
    if "OMPI_COMM_WORLD_RANK" not in environment:
        return None
    place = _place(environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # Open MPI 4 says where mpirun runs, which is usually rank 0's host too.
    found = re.search(r"tcp://([0-9.,]+):", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    return _without_master(
        environment,
        "mpirun",
        place,
        local_rank=environment.get("OMPI_COMM_WORLD_LOCAL_RANK"),
        job=environment.get("PMIX_NAMESPACE", ""),
        one_host=environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(place[1]),
        guesses=tuple(found[1].split(",")) if found else (),
        export="mpirun -x {}=...",
    )


def _hydra(environment: Environment) -> Launcher | None:
    """The mpirun of MPICH and Intel MPI. srun can set PMI_RANK too, but not MPI_LOCALRANKID."""
    if not {"PMI_RANK", "MPI_LOCALRANKID"} <= environment.keys():
        return None
    place = _place(environment, "PMI_RANK", "PMI_SIZE")
    one_host = environment.get("MPI_LOCALNRANKS") == str(place[1])
    # It has no job id, but one process starts all ranks of a host.
    job = f"{_hydra_proxy_pid()}" if one_host and "MASTER_PORT" not in environment else ""
    local_rank, export = environment["MPI_LOCALRANKID"], "mpirun -genv {} ..."
    return _without_master(environment, "mpirun", place, local_rank, job, one_host, (), export)


def _hydra_proxy_pid() -> int:
    """The nearest ancestor that is not a wrapper around this rank."""
    import psutil

    process = psutil.Process(os.getppid())
    with contextlib.suppress(psutil.Error):
        while "MPI_LOCALRANKID" in process.environ() and (parent := process.parent()):
            process = parent
    return process.pid


def _pals(environment: Environment) -> Launcher | None:
    """The mpiexec of HPE Cray systems. With PMIx, it does not set the job's size."""
    if "PALS_RANKID" not in environment:
        return None
    size_name = "PMI_SIZE" if "PMI_SIZE" in environment else "WORLD_SIZE"
    place = _place(environment, "PALS_RANKID", size_name)
    local_size = environment.get("PALS_LOCAL_SIZE", environment.get("PMI_LOCAL_SIZE"))
    return _without_master(
        environment,
        "mpirun",
        place,
        local_rank=environment.get("PALS_LOCAL_RANKID", environment.get("PMI_LOCAL_RANK")),
        job=environment.get("PALS_APID", ""),
        one_host=local_size == str(place[1]),
        guesses=(),
        export="mpiexec --env {}=...",
    )


def _slurm(environment: Environment) -> Launcher | None:
    # A batch script and an interactive shell have SLURM_PROCID too, but are not ranks.
    step = environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID", ""))
    if not step.isdecimal() or int(step) >= _SLURM_OWN_STEPS:
        return None
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
    if "SLURM_PTY_PORT" in environment and _is_in_pty_shell(environment, tasks):
        return None
    nodes = environment.get("SLURM_STEP_NODELIST", environment.get("SLURM_NODELIST"))
    return _without_master(
        environment,
        "srun",
        _place(environment, "SLURM_PROCID", tasks),
        local_rank=environment.get("SLURM_LOCALID"),
        job=f"{environment.get('SLURM_JOB_ID')}.{step}",
        one_host=environment.get("SLURM_STEP_NUM_NODES") == "1",
        guesses=(first_host(nodes),) if nodes else (),
    )


def _is_in_pty_shell(environment: Environment, tasks: str) -> bool:
    """The tasks of an srun in that shell inherit its variables, but not its terminal."""
    if environment.get(tasks, "1") == "1":
        return True
    is_the_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    return environment.get("SLURM_PROCID") == "0" and not is_the_task and _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _plain(environment: Environment) -> Launcher | None:
    """torch.distributed's own variables, as Kubernetes operators and shell loops set them."""
    if not {"RANK", "WORLD_SIZE"} <= environment.keys():
        return None
    rank, size = _place(environment, "RANK", "WORLD_SIZE")
    address = _required(environment, "MASTER_ADDR")
    first = environment.get("LOCAL_RANK", "0") == "0"
    # Some operators give rank 0 localhost, and the other ranks its real name.
    one_host = _is_own(address) and environment.get("LOCAL_WORLD_SIZE") == str(size)
    return Launcher("env", rank, size, first, "", (address,), _port(environment), one_host)


# Innermost first: srun may start mpirun's daemons, and either may start torchrun.
_READERS: dict[str, Callable[[Environment], Launcher | None]] = {
    "torchrun": _torchrun,
    "mpirun": lambda environment: _open_mpi(environment) or _hydra(environment),
    "srun": _slurm,
    "env": _plain,
    # Last, because srun sets its variables too, and its users often set RANK from them.
    "pals": _pals,
}


def _without_master(
    environment: Environment,
    name: str,
    place: tuple[int, int],
    local_rank: str | None,
    job: str,
    one_host: bool,
    guesses: tuple[str, ...],
    export: str = Launcher.export,
) -> Launcher:
    """For launchers that set no rendezvous address. The user may have set MASTER_ADDR."""
    given = environment.get("MASTER_ADDR")
    addresses = (given,) if given else (LOOPBACK,) if one_host else guesses
    if not addresses:
        raise UsageError(
            f"{name} does not say where rank 0 runs. Set MASTER_ADDR to its host for every rank: "
            + export.format("MASTER_ADDR")
        )
    port = _port(environment) if environment.get("MASTER_PORT") else _derived_port(job)
    first = local_rank in (None, "0")
    loopback_only = one_host and _is_own(addresses[0])
    return Launcher(name, *place, first, job, addresses, port, loopback_only, export)


def first_host(node_list: str) -> str:
    """The first host of a Slurm node list such as gpu[03-07,12],login2."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _is_own(address: str) -> bool:
    return address in (LOOPBACK, "localhost")


def _derived_port(job: str) -> int:
    return DERIVED_PORTS[zlib.crc32(os.fsencode(job)) % len(DERIVED_PORTS)]


def _port(environment: Environment) -> int:
    return _number(environment, "MASTER_PORT", 1, 65535)


def _place(environment: Environment, rank_name: str, size_name: str) -> tuple[int, int]:
    size = _number(environment, size_name, 1, 10**6)
    return _number(environment, rank_name, 0, size - 1), size


def _number(environment: Environment, name: str, least: int, most: int) -> int:
    text = _required(environment, name)
    if not re.fullmatch("[0-9]{1,18}", text):
        raise UsageError(f"The variable {name} must be a whole number, not {text!r}.")
    check_range(f"The variable {name}", int(text), least, most)
    return int(text)


def _required(environment: Environment, name: str) -> str:
    if not (text := environment.get(name, "").strip()):
        raise UsageError(
            f"A launcher's variables are set, but {name} is not. Set it, or add --launcher none "
            "to start local ranks."
        )
    return text
