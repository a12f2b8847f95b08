from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator

import pytest
from asking import Probe


@pytest.fixture
def probe() -> Iterator[Probe]:
    with subprocess.Popen([os.environ["TOKENIZE_PROBE"]], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Probe(process)
    assert process.returncode == 0
