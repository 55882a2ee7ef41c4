import os
from unittest import mock

import jax
import pytest

from maxjax.collectives._command import launchers

pytestmark = pytest.mark.bulk

MPI_5 = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"
BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{BATCH} SLURM_STEP_NODELIST=127.0.0.1 SLURM_PROCID=3 SLURM_LOCALID=1"


@pytest.fixture
def launch(monkeypatch):
    """Sets a launcher's variables, and returns what stands in for JAX's joining."""
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(launchers.importlib.util, "find_spec", lambda name: None)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_COORDINATOR")):
            monkeypatch.delenv(name)

    def launch(variables):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        return initialize

    return launch


@pytest.mark.parametrize(
    ("variables", "flags", "coordinator", "detection"),
    [
        (SRUN, "", None, "slurm"),
        (f"{SRUN} SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=4", "", None, "slurm"),
        (f"{BATCH} {MPI_5} OMPI_MCA_orte_hnp_uri=0.0;tcp://127.0.0.1:1", "", None, "ompi"),
        (MPI_5, "--coordinator 127.0.0.1:7", "127.0.0.1:7", "deactivate"),
        (f"{MPI_5} OMPI_COMM_WORLD_LOCAL_SIZE=4", "", "127.0.0.1:29500", "deactivate"),
    ],
)
def test_cluster_takes_the_launchers_job(run, launch, variables, flags, coordinator, detection):
    initialize = launch(variables)
    assert run(f"all_reduce -e 1K -g 2 --cluster {flags}")[0] == 0
    assert initialize.call_args.args == (coordinator, 4, 3, [2, 3])
    assert initialize.call_args.kwargs["cluster_detection_method"] == detection


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ("", "--cluster", "start it with srun or mpirun"),
        (BATCH, "--cluster", "start it with srun"),
        (MPI_5, "--cluster", "Give --coordinator"),
        ("SLURM_PROCID=1", "--cluster", "SLURM_NTASKS must be a number"),
        (MPI_5, "", "one of 4 processes"),
        (SRUN, "", "Give --cluster"),
        ("PMI_SIZE=2 PMI_RANK=0", "", "--process-id $PMI_RANK"),
        ("WORLD_SIZE=2 RANK=1", "", "--process-id $RANK"),
    ],
)
def test_a_job_that_is_not_joined_does_not_pass(run, launch, variables, flags, message):
    initialize = launch(variables)
    status, rows, text = run(f"all_reduce -e 1K {flags}")
    assert (status, rows, initialize.called) == (2, [], False)
    assert message in text


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        (MPI_5, "--num-processes 1"),
        (BATCH, ""),
        ("SLURM_NTASKS=4", ""),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", ""),
    ],
)
def test_a_process_that_is_meant_to_be_alone_runs(run, launch, variables, flags):
    initialize = launch(variables)
    status, _, text = run(f"all_reduce -e 1K {flags}")
    assert (status, initialize.called) == (0, False)
    assert ("use srun and --cluster" in text) == (variables == BATCH)
