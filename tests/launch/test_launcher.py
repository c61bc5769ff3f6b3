import os
import subprocess
import sys

import pytest

import driving
from commbench.core.errors import UsageError
from commbench.launch.launcher import DERIVED_PORTS, find_launcher, first_host


def variables(text):
    return dict(word.split("=") for word in text.split())


BATCH = variables("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_NODELIST=gpu[01-04]")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 "
    "SLURM_STEP_NODELIST=gpu[03-04] PMI_RANK=5 PMI_SIZE=8"
)
MPIRUN = variables(
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_NAMESPACE=9 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_orte_hnp_uri=1.0;tcp://10.0.0.1,10.1.0.1:4711"
)
HYDRA = variables("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")
PALS = variables("PALS_RANKID=5 PALS_APID=a PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 MASTER_ADDR=x1")
IN_SHELL = {"SLURM_PTY_PORT": "4000"}
PLAIN = variables("RANK=3 WORLD_SIZE=6 MASTER_ADDR=head MASTER_PORT=29500")
TORCHRUN = PLAIN | variables("TORCHELASTIC_RUN_ID=none LOCAL_RANK=0 LOCAL_WORLD_SIZE=3")


@pytest.mark.parametrize(
    ("environment", "found"),
    [
        (SRUN, ("srun", 5, 8, ("gpu03",))),
        (MPIRUN, ("mpirun", 2, 4, ("10.0.0.1", "10.1.0.1"))),
        (HYDRA, ("mpirun", 1, 2, ("127.0.0.1",))),
        (PLAIN, ("env", 3, 6, ("head",))),
        (PALS, ("mpirun", 5, 8, ("x1",))),
        (SRUN | IN_SHELL, ("srun", 5, 8, ("gpu03",))),
        (SRUN | TORCHRUN, ("torchrun", 3, 6, ("head",))),
        (MPIRUN | TORCHRUN, ("torchrun", 3, 6, ("head",))),
        (SRUN | MPIRUN, ("mpirun", 2, 4, ("10.0.0.1", "10.1.0.1"))),
        # What a batch script exported is the same for every task.
        (SRUN | PLAIN, ("srun", 5, 8, ("head",))),
        (BATCH | PLAIN, ("env", 3, 6, ("head",))),
    ],
)
def test_one_launchers_variables_are_taken_as_a_whole(environment, found):
    launcher = find_launcher(None, environment)
    assert (launcher.name, launcher.rank, launcher.size, launcher.addresses) == found
    assert launcher.loopback_only == (environment is HYDRA)


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"RANK": "3"},
        BATCH,
        BATCH | {"SLURM_STEP_ID": "4294967290"},
        SRUN | IN_SHELL | variables("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"),
    ],
)
def test_a_batch_script_or_a_shell_in_a_job_is_no_rank(environment):
    assert find_launcher(None, environment) is None


def test_a_launcher_can_be_chosen():
    assert find_launcher("srun", SRUN | TORCHRUN).rank == 5
    assert find_launcher("none", TORCHRUN) is None
    with pytest.raises(UsageError, match="its variables are not set"):
        find_launcher("mpirun", SRUN)


def test_all_ranks_of_a_job_find_one_port_and_other_jobs_another():
    def port(environment, **more):
        return find_launcher(None, environment | more).port

    assert port(SRUN) == port(SRUN, SLURM_PROCID="0") in DERIVED_PORTS
    assert len({port(SRUN), port(SRUN, SLURM_STEP_ID="1"), port(SRUN, SLURM_JOB_ID="8")}) == 3
    assert port(SRUN, MASTER_PORT="1234") == 1234
    assert port(TORCHRUN) == 29500
    assert port(TORCHRUN, TORCHELASTIC_USE_AGENT_STORE="True") in DERIVED_PORTS


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (PLAIN | {"RANK": "6"}, "RANK must be between 0 and 5"),
        (PLAIN | {"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        (PLAIN | {"MASTER_ADDR": ""}, "MASTER_ADDR is not"),
        (HYDRA | {"MPI_LOCALNRANKS": "1"}, "mpirun -genv MASTER_ADDR"),
        (PALS | {"MASTER_ADDR": ""}, "mpiexec --env MASTER_ADDR"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK is set.*--launcher none"),
        ({"FLUX_TASK_RANK": "1"}, "FLUX_TASK_RANK is set"),
        ({"RANK": "1", "MASTER_ADDR": "head"}, "RANK is set"),
    ],
)
def test_broken_variables_are_named(environment, cause):
    with pytest.raises(UsageError, match=cause):
        find_launcher(None, environment)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,9-12],m1", "n007"), ("r[1-2]n[03-04]-ib", "r1n03-ib")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(("has_terminal", "is_rank"), [(True, False), (False, True)])
def test_a_shell_with_several_tasks_has_a_terminal_and_its_sruns_tasks_have_none(
    monkeypatch, has_terminal, is_rank
):
    monkeypatch.setattr("commbench.launch.launcher._has_terminal", lambda: has_terminal)
    first = SRUN | IN_SHELL | {"SLURM_PROCID": "0"}
    assert bool(find_launcher(None, first)) == is_rank
    assert find_launcher(None, first | {"SLURM_TASK_PID": str(os.getpid())})


def test_mpichs_ranks_find_one_port_behind_a_wrapper_that_forks():
    code = "from commbench.launch.launcher import find_launcher; print(find_launcher(None).port)"
    wrapper = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    ports = {
        subprocess.check_output(wrapper, env=driving.environment(HYDRA), timeout=60)
        for _ in range(2)
    }
    assert len(ports) == 1


def test_rank_0_listens_outward_if_it_alone_is_given_localhost():
    rank_0 = PLAIN | {"RANK": "0", "MASTER_ADDR": "localhost"}
    assert not find_launcher(None, rank_0).loopback_only
    assert find_launcher(None, rank_0 | {"LOCAL_WORLD_SIZE": "6"}).loopback_only
