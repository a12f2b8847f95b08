"""Runs that a release stored must resume, to the records that the release printed. See tests/formats/README.md."""

import json
import shutil
from pathlib import Path

import pytest
from runs import DEVICE, assert_close, merged

STORED = Path(__file__).parents[1] / "formats" / "checkpoint-1"
# For each run, the upgrade steps of CHANGELOG.md: keys to set, and keys to allow a change of.
UPGRADES = {
    "adamw": ({}, []),
    "muon": ({}, []),
    "kfac": ({}, []),
    "chat": ({}, []),
    "grpo": ({}, []),
    "token_length": ({}, []),
}
ROUNDED = ("kl", "weights_hash")


@pytest.fixture
def stored(lab, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, lab.path("stored"), symlinks=True))
    return Path(folder)


def config_of(name):
    return json.loads((STORED / f"{name}.json").read_text()) | {"device": DEVICE}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", UPGRADES)
def test_format_1_resumes_on_other_ranks_to_the_releases_records(lab, stored, name, ranks):
    changes, allowed = UPGRADES[name]
    # An exact run also notices another processor than the one that stored it.
    flags = [f"--allow-change={key}" for key in [*allowed, "device"]]
    run = lab.run(merged(config_of(name), changes), *flags, ranks=ranks, output=stored / name)
    assert run.records("start")[0]["step"] == 4

    expected = [json.loads(line) for line in (STORED / f"{name}.expected.jsonl").read_text().splitlines()]
    for event in {record["event"] for record in expected}:
        records = [record for record in expected if record["event"] == event]
        history = run.history(event)
        assert [record.get("kl", 0) for record in history] == pytest.approx([r.get("kl", 0) for r in records], abs=1e-6)
        assert_close(history, [{key: record[key] for key in record.keys() - set(ROUNDED)} for record in records])
