"""However a job ends, it ends soon, with one message and one status."""

import os
import signal
import socket
import time

import pytest
from probing import MPIRUN, PROBE, TORCHRUN, Job, children_of, is_running, needs_mpirun, needs_torchrun, wait_until

SHORT_TIMEOUT_S = 2


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_is_named_once(job: Job, victim: int, how: signal.Signals) -> None:
    job.script(4, "train", TRAINER_TIMEOUT=SHORT_TIMEOUT_S if how == signal.SIGSTOP else 300)
    os.kill(job.reach("training", 4)[victim], how)
    start = time.monotonic()
    assert job.statuses(but=victim) == [1, 1, 1]
    assert time.monotonic() - start < SHORT_TIMEOUT_S + 3
    assert job.values("failed", "rank") == [rank for rank in range(4) if rank != victim]
    if how == signal.SIGSTOP:
        job.processes[victim].send_signal(signal.SIGCONT)
        assert job.statuses() == [1] * 4
    assert len(job.errors) == 1 and job.errors[0].startswith(f"rank {victim} ")


@pytest.mark.parametrize("victim, how", [(0, signal.SIGKILL), (0, signal.SIGSTOP), (2, signal.SIGSTOP)])
def test_a_rank_that_is_lost_while_the_others_shut_down_is_named(job: Job, victim: int, how: signal.Signals) -> None:
    job.script(3, "collectives=9", "report", f"{victim}:sleep=600000", TRAINER_TIMEOUT=SHORT_TIMEOUT_S)
    os.kill(job.reach("report", 3)[victim], how)
    assert job.statuses(but=victim) == [1, 1]
    assert len(job.errors) == 1 and job.errors[0].startswith(f"rank {victim} ")


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_arrives_is_named(job: Job, absent: int) -> None:
    job.script(3, only={0, 1, 2} - {absent}, TRAINER_TIMEOUT=1)
    assert job.statuses() == [1, 1]
    assert len(job.errors) == 1 and job.errors[0].startswith(f"rank {absent} did not")


@pytest.mark.parametrize("victim", [0, 1])
def test_ranks_say_whom_they_wait_for_and_a_signal_ends_all_that_have_met(job: Job, victim: int) -> None:
    job.script(3, "--hold", only=[0, 1])
    job.say(f"rank 0 is waiting for rank 2 to arrive at 127.0.0.1 port {job.port}", "rank 1 is waiting for the other")
    job.processes[victim].send_signal(signal.SIGINT)
    assert job.statuses() == [128 + signal.SIGINT] * 2
    assert job.errors == ["rank 1: " * victim + "a signal came while waiting for the other ranks"]


@pytest.mark.parametrize("awaited", ["rank 0", "torchrun's store"])
def test_a_signal_ends_the_wait_for_a_first_contact(job: Job, awaited: str) -> None:
    job.script(2, "--hold", only=[1], TORCHELASTIC_USE_AGENT_STORE=awaited != "rank 0")
    job.say(f"rank 1 is waiting for {awaited} at 127.0.0.1 port {job.port}")
    job.processes[0].terminate()
    assert job.statuses() == [128 + signal.SIGTERM]


def test_a_signal_ends_the_wait_for_a_mute_server(job: Job) -> None:
    with socket.create_server(("127.0.0.1", job.port)) as server:
        job.script(2, "--hold", only=[1])
        with server.accept()[0]:
            job.processes[0].terminate()
            assert job.statuses() == [128 + signal.SIGTERM]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param([*MPIRUN, "-np", "2"], marks=needs_mpirun),
        pytest.param([*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], marks=needs_torchrun),
    ],
)
def test_a_signal_ends_a_wait_at_the_launcher(job: Job, confined: list[str], launcher: list[str]) -> None:
    script = """
        test "$RANK$OMPI_COMM_WORLD_RANK" = 0 && exec sleep 600
        "$0" --hold & echo "pid $! " >&2
        wait $!; echo "status $? " >&2
    """
    job.start([*confined, *launcher, "sh", "-c", script, PROBE]).say("rank 1 is waiting for rank 0 to tell")
    os.kill(int(job.stderr.split("pid ")[1].split()[0]), signal.SIGTERM)
    job.say(f"status {128 + signal.SIGTERM} ")


@pytest.mark.parametrize(
    "size, actions, message",
    [
        (1, ["fail=2"], "asked to fail"),
        (4, ["fail=2"], "asked to fail"),
        (3, ["2:fail=2", "sleep=600000"], "rank 2: asked to fail"),
        (3, ["connect", "0:fail=2", "train"], "asked to fail"),
        # Unwinding breaks the collective that rank 1 has queued, and the others must not blame that.
        (3, ["connect", "0:sleep=100", "1:queue", "1:sleep=50", "1:throw", "train"], "rank 1: asked to throw"),
    ],
)
def test_a_failure_has_one_message_and_one_status(job: Job, size: int, actions: list[str], message: str) -> None:
    assert job.script(size, *actions).statuses() == [2] * size
    assert job.stderr == f"error: {message}\n"
    assert job.values("failed", "rank") == list(range(size))


def test_a_stuck_failure_action_does_not_keep_the_job(job: Job) -> None:
    assert job.script(2, "0:stick", "1:fail=2", "sleep=600000").statuses() == [2, 2]


def test_a_rank_that_finishes_early_is_no_deadlock(job: Job) -> None:
    assert job.script(2, "0:gather=1").statuses() == [1, 1]
    assert job.errors == ["rank 1 finished while others were waiting"]


def test_a_job_survives_being_suspended_as_a_whole(job: Job) -> None:
    parent = job.nproc(3, "train", TRAINER_TIMEOUT=1).processes[0]
    job.reach("training", 3)
    os.killpg(parent.pid, signal.SIGSTOP)
    time.sleep(2)
    os.killpg(parent.pid, signal.SIGCONT)
    time.sleep(0.5)
    parent.terminate()
    job.succeed(3)


def test_signals_interrupt_nothing(job: Job) -> None:
    parent = job.nproc(3, "gather=2000000", "collectives=300000", "report", "1:sleep=300").processes[0]
    wait_until(lambda: children_of(parent.pid), pause_s=0)
    while not job.events("report") and parent.poll() is None:
        parent.send_signal(signal.SIGUSR1)
        time.sleep(0.0005)
    job.succeed(3)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_nproc_passes_on_a_signal_from_the_start(job: Job, stop: signal.Signals) -> None:
    parent = job.nproc(6, "train").processes[0]
    wait_until(lambda: children_of(parent.pid), pause_s=0)
    parent.send_signal(stop)
    assert job.succeed(6).values("stopped", "signal") == [stop] * 6


def test_nproc_returns_the_status_of_its_ranks(job: Job) -> None:
    assert job.nproc(3, "1:fail=2", "gather=1").statuses() == [2]


def test_nproc_reports_a_killed_rank(job: Job) -> None:
    assert job.nproc(3, "connect", "1:crash", "train").statuses() == [1]
    assert "rank 1 was ended by signal 9" in job.stderr
    assert job.errors == ["rank 1 died or lost its connection"]


def test_nproc_kills_a_frozen_rank(job: Job) -> None:
    frozen = job.nproc(3, "train", TRAINER_TIMEOUT=1).reach("training", 3)[1]
    os.kill(frozen, signal.SIGSTOP)
    assert job.statuses() == [1]
    assert not is_running(frozen)


def test_ranks_die_with_the_nproc_parent(job: Job) -> None:
    ranks = job.nproc(2, "train").reach("training", 2)
    job.processes[0].kill()
    wait_until(lambda: not any(map(is_running, ranks)))
    assert not job.events("finished")
