"""The GPU path. A test is skipped if there are too few GPUs for its ranks."""

import os
import signal

import pytest
from probing import PROBE, Job, NewJob


def require_gpus(job: Job, count: int) -> None:
    if job.script(1, "--gpu", f"gpus={count}").statuses() != [0]:
        pytest.skip(job.stderr)


@pytest.mark.parametrize("size", [2, 3])
def test_collectives(new_job: NewJob, size: int) -> None:
    require_gpus(new_job(), size)
    new_job().nproc(size, "--gpu", "collectives=1", "collectives=70001").succeed(size)


def test_a_ticket_does_not_wait_for_later_collectives(new_job: NewJob) -> None:
    require_gpus(new_job(), 2)
    new_job().nproc(2, "--gpu", "tickets").succeed(2)


def test_an_environment_that_asks_nccl_not_to_block_changes_nothing(new_job: NewJob) -> None:
    require_gpus(new_job(), 2)
    new_job().nproc(2, "--gpu", "collectives=9", NCCL_COMM_BLOCKING=0).succeed(2)


def test_two_ranks_on_one_gpu_are_told_so(new_job: NewJob) -> None:
    require_gpus(new_job(), 1)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = new_job().script(2, "--gpu", "connect", CUDA_VISIBLE_DEVICES=first)
    assert job.statuses() == [1, 1]
    assert len(job.errors) == 1 and "duplicate gpu" in job.errors[0].lower()


@pytest.mark.parametrize("victim, how", [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_rank_that_waits_for_the_device_leaves_when_its_peer_is_lost(
    new_job: NewJob, victim: int, how: signal.Signals
) -> None:
    require_gpus(new_job(), 2)
    job = new_job().script(2, "--gpu", "connect", "report", f"{victim}:sleep=600000", "train", TRAINER_TIMEOUT=3)
    os.kill(job.reach("report", 2)[victim], how)
    assert job.statuses(but=victim) == [1]
    assert len(job.errors) == 1 and job.errors[0].startswith(f"rank {victim} ")


def test_shutting_down_does_not_wait_for_a_lost_peer(new_job: NewJob) -> None:
    require_gpus(new_job(), 2)
    job = new_job().script(2, "--gpu", "collectives=9", "report", "1:sleep=600000")
    os.kill(job.reach("report", 2)[1], signal.SIGKILL)
    assert job.statuses(but=1) == [1]
    assert job.errors == ["rank 1 died or lost its connection"]


def test_an_exception_ends_a_job_whose_other_rank_is_in_a_collective(new_job: NewJob) -> None:
    require_gpus(new_job(), 2)
    job = new_job().script(2, "--gpu", "connect", "1:sleep=300", "1:throw", "train")
    assert job.statuses() == [2, 2]
    assert job.errors == ["rank 1: asked to throw"]


def test_gpus_per_task_is_advised_against(new_job: NewJob) -> None:
    require_gpus(new_job(), 2)
    job = new_job()
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_GPUS_PER_TASK": 1}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
    for rank in range(2):
        job.start([PROBE, "--gpu", "collectives=9"], {**step, **meeting, "SLURM_PROCID": rank})
    assert job.succeed(2).stderr.count("--gpus-per-node") == 1
