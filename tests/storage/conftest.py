import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest
from driving import NewProbe, Probe
from servers import faulty, nginx, s3  # noqa: F401


@pytest.fixture
def new_probe(tmp_path: Path) -> Iterator[NewProbe]:
    """Starts probes that share a cache. Keywords are environment variables."""
    with contextlib.ExitStack() as stack:
        yield lambda **env: stack.enter_context(contextlib.closing(Probe(tmp_path / "cache", env)))


@pytest.fixture
def probe(new_probe: NewProbe) -> Probe:
    return new_probe()


@pytest.fixture
def data(tmp_path: Path) -> Path:
    return tmp_path / "data"
