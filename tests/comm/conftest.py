from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from probing import Host, Job, NewHost, NewJob


@pytest.fixture
def cleanup() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_job(tmp_path: Path, cleanup: contextlib.ExitStack) -> NewJob:
    serial = itertools.count()
    return lambda: cleanup.enter_context(contextlib.closing(Job(tmp_path / f"job-{next(serial)}")))


@pytest.fixture
def job(new_job: NewJob) -> Job:
    return new_job()


def open_host(cleanup: contextlib.ExitStack) -> Host | None:
    if not all(shutil.which(tool) for tool in ("unshare", "nsenter", "ip", "ss")):
        return None
    host = cleanup.enter_context(contextlib.closing(Host()))
    return host if host.is_up else None


@pytest.fixture
def new_host(cleanup: contextlib.ExitStack) -> NewHost:
    return lambda: open_host(cleanup) or pytest.skip("network namespaces need root, iproute2 and util-linux")


@pytest.fixture
def confined(cleanup: contextlib.ExitStack) -> list[str]:
    """A prefix for launchers that listen on all interfaces, which leaves them only loopback where that is allowed."""
    host = open_host(cleanup)
    return host.enter if host else []
