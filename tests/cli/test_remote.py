"""Training from MDS data sets, on the disk and on servers."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from runs import SEQ_LEN, VOCAB, merged, untimed
from servers import clean_environment

streaming = pytest.importorskip(
    "streaming", reason="mosaicml-streaming is not installed; see scripts/test --with-pytorch"
)

SHARDS = 40


@pytest.fixture(autouse=True)
def _nobody_elses_servers(monkeypatch):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)


def write_mds(lab, columns, samples, **options):
    with streaming.MDSWriter(
        out=str(folder := lab.path("mds")), columns=columns, hashes=["xxh64"], **options
    ) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


@pytest.fixture
def shards(lab):
    rows = lab.random.integers(0, VOCAB, (8 * SHARDS, SEQ_LEN + 1), dtype=np.int32)
    folder = write_mds(
        lab, {"tokens": "ndarray:int32"}, [{"tokens": row} for row in rows], compression="zstd", size_limit=1000
    )
    assert len(list(folder.glob("*.zstd"))) == SHARDS
    return folder


def streamed(lab, location, **changes):
    config = lab.config(str(location), duration="1ep", exact=True, batch={"global": 16}, data={"shuffle_shards": 4})
    return merged(config, changes)


@pytest.mark.parametrize("kind", ["nginx", "s3"])
def test_a_run_moves_from_a_server_to_the_disk(lab, shards, kind, request):
    server = request.getfixturevalue(kind)
    small_cache = {"cache_gib": 14_000 / 2**30, "eval": 0.05}
    config = streamed(lab, server.publish(shards), data=small_cache, eval={"every": 4})
    first = lab.run(config, "--stop-after", 15, ranks=3, env=server.env)
    assert sum(path.stat().st_size for path in lab.folder.glob("cache/**/mds-shards/*")) <= 14_000
    local = streamed(lab, shards, data={"eval": 0.05}, eval={"every": 4})
    assert lab.run(local, output=first.output, ranks=2).saved() == lab.run(local).saved()


def test_training_starts_after_the_first_shards_and_fetches_each_once(lab, shards, nginx):
    config = streamed(lab, url := nginx.publish(shards))
    first = lab.run(config, "--stop-after", 1, ranks=3, env=nginx.env)
    # The first shard, which shows the columns; the two windows that reading ahead reaches; and one more.
    assert len([name for name in nginx.requests(url) if name != "index.json"]) <= 1 + 3 * 4
    lab.run(config, output=first.output, ranks=2, env=nginx.env)
    assert len({name for name in nginx.requests(url) if name != "index.json"}) == SHARDS
    # The first launch may have ended while it was fetching a window.
    assert len([name for name in nginx.requests(url) if name != "index.json"]) <= SHARDS + 4


def test_dropped_connections_change_nothing_and_a_damaged_shard_loses_nothing(lab, shards, faulty):
    config = streamed(lab, faulty.publish(shards), data={"shuffle": False})
    faulty.faults["shard.00003.mds.zstd"] = ["drop", 503, "damage"]
    faulty.faults["shard.00020.mds.zstd"] = ["damage"] * 99
    failed = lab.start(config, ranks=2).exits(2)
    assert "shard.00020.mds.zstd" in failed.stderr and failed.records("checkpoint")[-1]["step"] == 10
    faulty.faults.clear()
    assert (
        lab.run(config, output=failed.output).saved() == lab.run(streamed(lab, shards, data={"shuffle": False})).saved()
    )


def test_an_evaluation_that_cannot_read_loses_nothing(lab, shards, faulty):
    config = lab.config(data={"eval": faulty.publish(shards)})
    faulty.faults["shard.00007.mds.zstd"] = [404] * 99
    failed = lab.start(config, ranks=2).exits(2)
    assert failed.stderr.count("error: ") == 1 and failed.records("checkpoint")[-1]["step"] == 5
    faulty.faults.clear()
    again = lab.run(config, output=failed.output)
    assert not again.records("step") and again.records("eval")[0]["samples"] == 8 * SHARDS


def test_a_signal_ends_the_wait_for_a_stalled_server(lab, shards, faulty):
    faulty.faults["shard.00020.mds.zstd"] = ["stall"] * 99
    run = lab.start(streamed(lab, faulty.publish(shards), data={"shuffle": False}), ranks=2).reaches(9)
    run.processes[0].send_signal(signal.SIGTERM)
    assert run.exits(128 + signal.SIGTERM).records("checkpoint")[-1]["step"] in (9, 10)


def test_a_plan_shows_no_secret_and_streams_are_not_packed(lab, shards, faulty):
    config = streamed(lab, faulty.publish(shards).replace("://", "://me:sesame@") + "?token=sesame")
    plan = lab.run(config, command="plan")
    refusal = lab.refusal(merged(config, {"data": {"pack": True}}))
    assert "data.pack" in refusal and "sesame" not in plan.stdout + plan.stderr + refusal


def test_the_columns_that_llm_foundry_writes(lab):
    prompts, responses = ([lab.random.integers(32, 97, 3 + n % 5).tolist() for n in range(12)] for _ in range(2))
    rows = [{"input_ids": p + r, "labels": [-100] * len(p) + r} for p, r in zip(prompts, responses)]
    pairs = [{"prompt": bytes(p).decode(), "response": bytes(r).decode()} for p, r in zip(prompts, responses)]
    texts = [{"text": pair["prompt"] * 9} for pair in pairs]
    turns = [{"input_ids": p, "labels": r} for p, r in zip(prompts, responses)]

    def steps(path):
        return untimed(lab.run(lab.config(str(path), duration=3, model={"vocab": 257})).records("step"))

    def as_bytes(record):
        return {key: np.array(ids, np.int64).tobytes() for key, ids in record.items()}

    for records, columns, samples in [
        (rows, {"turns": "json"}, [{"turns": [turn]} for turn in turns]),
        (rows, {"input_ids": "bytes", "labels": "bytes"}, map(as_bytes, turns)),
        ([{"input_ids": p} for p in prompts], {"tokens": "bytes"}, [as_bytes({"tokens": p}) for p in prompts]),
        (pairs, {"prompt": "str", "response": "str"}, pairs),
        (texts, {"text": "str"}, texts),
    ]:
        (lines := lab.path("same.jsonl")).write_text("\n".join(map(json.dumps, records)))
        assert steps(write_mds(lab, columns, samples)) == steps(lines)


def test_a_folder_of_data_sets_and_text_that_changes_under_the_same_index(lab):
    def first_step(text):
        shutil.rmtree(lab.folder / "sets", ignore_errors=True)
        for name in "ab":
            with streaming.MDSWriter(out=str(lab.folder / "sets" / name), columns={"text": "str"}) as writer:
                writer.write({"text": text * 20})
        return lab.run(lab.config(str(lab.folder / "sets"), duration=1, model={"vocab": 257})).records("step")[0]

    before, after = first_step("abc"), first_step("xyz")
    assert before["targets"] == 5 * SEQ_LEN and before["loss"] != after["loss"]
