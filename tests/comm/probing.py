"""Launches the probe program as a job, and reads what its ranks report."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

PROBE = os.environ["COMM_PROBE"]
PATIENCE_S = 60
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "OMP_")
LAUNCHER_VARIABLES += ("KUBERNETES_", "NCCL_NVLS_", "PET_")

needs_torchrun = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
needs_mpirun = pytest.mark.skipif(not shutil.which(MPIRUN[0]), reason="Open MPI is not installed")


def free_port() -> int:
    with socket.socket() as finder:
        finder.bind(("127.0.0.1", 0))
        return int(finder.getsockname()[1])


def wait_until(condition: Callable[[], object], explain: Callable[[], str] = str, pause_s: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(pause_s)


def children_of(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Host:
    """A network namespace with nothing but loopback, which lasts until it is closed."""

    def __init__(self) -> None:
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "ip link set lo up && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout
        self.is_up = self._keeper.stdout.readline() == b"up\n"
        self.pid = self._keeper.pid
        # Without --root, entering a mount namespace would leave a chroot.
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--root", "--wd"]

    def run(self, script: str) -> str:
        return subprocess.check_output([*self.enter, "sh", "-ec", script], text=True)

    def listening(self) -> set[str]:
        """The addresses on which anything listens."""
        lines = self.run("ss --listening --tcp --numeric --no-header").splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

    def close(self) -> None:
        self._keeper.communicate()


class Job:
    """Processes that share one standard output and one standard error."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.port = free_port()
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"

    def start(self, command: Sequence[str], env: Mapping[str, object] | None = None) -> Job:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
        variables |= {name: str(value) for name, value in (env or {}).items()}
        with self._stdout.open("a") as stdout, self._stderr.open("a") as stderr:
            process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        self.processes.append(process)
        return self

    def nproc(self, size: int, *actions: str, **env: object) -> Job:
        return self.start([PROBE, "--nproc", str(size), *actions], env)

    def script(
        self, size: int, *actions: str, only: Iterable[int] | None = None, prefix: Sequence[str] = (), **env: object
    ) -> Job:
        """Starts each rank by itself, as a user's script would."""
        for rank in range(size) if only is None else only:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
            self.start([*prefix, PROBE, *actions], {**place, **meeting, **env})
        return self

    @property
    def stdout(self) -> str:
        return self._stdout.read_text()

    @property
    def stderr(self) -> str:
        return self._stderr.read_text()

    @property
    def errors(self) -> list[str]:
        return [line.removeprefix("error: ") for line in self.stderr.splitlines() if line.startswith("error: ")]

    def events(self, kind: str) -> list[dict[str, Any]]:
        whole_lines = self.stdout.split("\n")[:-1]
        records = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return sorted((record for record in records if record["event"] == kind), key=lambda record: record["rank"])

    def values(self, kind: str, field: str) -> list[Any]:
        return [record[field] for record in self.events(kind)]

    def reach(self, kind: str, ranks: int) -> list[int]:
        """Waits until that many ranks have reported, and returns their process ids by rank."""
        wait_until(lambda: len(self.events(kind)) >= ranks, lambda: self.stderr)
        return self.values(kind, "pid")

    def say(self, *texts: str) -> None:
        """Waits until standard error holds them all."""
        wait_until(lambda: all(text in self.stderr for text in texts), lambda: self.stderr)

    def statuses(self, but: int | None = None) -> list[int]:
        return [process.wait(PATIENCE_S) for index, process in enumerate(self.processes) if index != but]

    def succeed(self, ranks: int) -> Job:
        assert set(self.statuses()) == {0}, self.stderr
        assert self.values("finished", "rank") == list(range(ranks)), self.stderr
        return self

    def close(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                # torchrun puts its workers in sessions of their own.
                with contextlib.suppress(OSError):
                    for child in children_of(process.pid):
                        os.kill(child, signal.SIGKILL)
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


NewJob = Callable[[], Job]
NewHost = Callable[[], Host]
