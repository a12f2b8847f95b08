"""Agreement with mosaicml-streaming, in both directions."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from driving import Probe, Refusal, edit_entry

streaming = pytest.importorskip("streaming", reason="needs mosaicml-streaming")

INTEGER_TYPES = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]


@pytest.fixture(autouse=True)
def poll_often(monkeypatch: pytest.MonkeyPatch) -> None:
    """Left alone, a writer sleeps for a second as it finishes."""
    monkeypatch.setattr("streaming.base.format.base.writer.sleep", lambda _: time.sleep(0.001))


def write(folder: Path, columns: dict[str, str], samples: list[dict[str, Any]], **options: Any) -> None:
    with streaming.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)


def write_tokens(folder: Path, lengths: list[int], **options: Any) -> list[list[int]]:
    rows = [np.arange(length, dtype=np.int32) + i for i, length in enumerate(lengths)]
    write(folder, {"tokens": "ndarray:int32"}, [{"tokens": row} for row in rows], size_limit=4096, **options)
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_arrays_are_found_among_other_columns(probe: Probe, data: Path, dtype: str) -> None:
    image = pytest.importorskip("PIL.Image").new("RGB", (3, 2))
    arrays = {"b": "ndarray", "d": f"ndarray:{dtype}", "f": f"ndarray:{dtype}:2,3", "h": "bytes"}
    others = {"a": "pkl", "c": "int", "e": "png", "g": "float16", "i": "json", "j": "str"}
    limits = np.iinfo(dtype)
    array = np.array([[limits.min, 0, 1], [2, 3, min(limits.max, 2**63 - 1)]], dtype)
    sample = {"b": array, "d": array, "f": array, "h": array.astype(np.int64).tobytes()}
    sample |= {"a": {1}, "c": 7, "e": image, "g": 0.5, "i": {"x": [1]}, "j": "naïve"}
    write(data, arrays | others, [sample] * 3)
    assert probe.open(data)["columns"] == sorted(sample)
    for column in arrays:
        assert probe.read(range(3), column) == [array.ravel().tolist()] * 3
    assert probe("hold", "a", "j", 2) == ["str", list("naïve".encode())]
    assert probe.read([0], "absent") == [None]


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:16", "gz", "gz:1"])
def test_compressed_shards_are_read(probe: Probe, data: Path, compression: str | None) -> None:
    rows = write_tokens(data, [70_000, 1, 255, 256, 900, 70_000, 3], compression=compression, hashes=["sha1", "xxh64"])
    assert probe.open(data)["uses_cache"] == bool(compression)
    assert probe.read(range(len(rows)), threads=3) == rows


@pytest.mark.parametrize("compression", ["br", "bz2", "snappy"])
def test_other_compressions_are_refused_by_name(probe: Probe, data: Path, compression: str) -> None:
    write_tokens(data, [1], compression=compression)
    with pytest.raises(Refusal, match=f'compressed with "{compression}"'):
        probe.open(data)


@pytest.mark.parametrize("name", sorted(streaming.base.hashing.get_hashes()))
def test_every_hash_is_checked(probe: Probe, data: Path, name: str) -> None:
    rows = write_tokens(data, [100_000], compression="zstd", hashes=[name])
    assert probe.read_all(data) == rows
    edit_entry(data, lambda entry: entry["raw_data"]["hashes"].update({name: "00"}), shard=-1)
    with pytest.raises(Refusal, match=f"its {name} hash"):
        probe.read_all(data)


def test_a_merged_index_is_read(probe: Probe, data: Path) -> None:
    rows = write_tokens(data / "one", [500] * 5) + write_tokens(data / "two", [300] * 5, compression="zstd")
    write(data / "three", {"id": "int", "tokens": "ndarray:uint8:1"}, [{"id": 0, "tokens": np.ones(1, np.uint8)}])
    streaming.base.util.merge_index([str(data / part / "index.json") for part in ["one", "two", "three"]], str(data))
    assert probe("is_at", data)
    assert probe.read_all(data) == [*rows, [1]]


def test_streaming_reads_what_is_written(probe: Probe, data: Path, tmp_path: Path) -> None:
    samples = [[list(range(-100, length - 100)), [length]] for length in [70_000, 0, 1, 255, 256, *[300] * 9]]
    job = {"columns": ["labels", "input_ids"], "size_limit": 4096, "samples": samples, "finish": True}
    probe("write", data, json.dumps(job))
    # Given a remote folder, it copies the shards and checks their hashes.
    dataset = streaming.StreamingDataset(
        remote=str(data), local=str(tmp_path / "copy"), validate_hash="xxh64", batch_size=1
    )
    assert [[dataset[i][column].tolist() for column in job["columns"]] for i in range(dataset.size)] == samples
    assert probe.read_all(data, "labels") == [labels for labels, _ in samples]
    sizes = probe.open(data)["bytes"]
    assert len(sizes) > 3 and max(sizes[1:]) <= 4096
