"""Drives probe.cpp, and writes small data sets for it."""

import gzip
import hashlib
import itertools
import json
import os
import select
import struct
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from servers import clean_environment

ROWS_PER_SHARD = 4
ROW_LENGTH = 50
# Longer than any test may take, for those in which giving up would hide a hang.
ENDLESS_PATIENCE = 86_400_000


class Failure(Exception):
    """The library threw an Error."""


class Refusal(Failure):
    """The library threw an InputError."""


class Probe:
    def __init__(self, cache: Path, env: dict[str, str]) -> None:
        self.cache = cache
        self.process = subprocess.Popen(
            [os.environ["STORAGE_PROBE"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=clean_environment() | env,
            encoding="utf-8",
        )

    def __call__(self, *words: object) -> Any:
        print(*words, sep="\t", file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 60)[0], "the probe hangs"
        line = self.process.stdout.readline()
        assert line, "the probe has crashed"
        answer = json.loads(line)
        if "error" in answer:
            raise (Refusal if answer["status"] == 2 else Failure)(answer["error"])
        return answer["result"]

    def open(self, location: object, limit: int = 1 << 30, patience: int = 200, reader: str = "a") -> dict[str, Any]:
        """`patience` is in milliseconds."""
        return self("open", reader, location, self.cache, limit, patience)

    def read(self, indices: Iterable[int], column: str = "tokens", threads: int = 1, reader: str = "a") -> list[Any]:
        return self("read", reader, column, threads, *indices)

    def read_all(self, location: object, column: str = "tokens") -> list[Any]:
        return self.read(range(self.open(location)["size"]), column)

    def cached(self, pattern: str = "*.shard") -> list[Path]:
        return list(self.cache.glob(f"mds-shards/{pattern}"))

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def close(self) -> None:
        if self.process.returncode is None:
            try:
                self.process.communicate(timeout=60)
            finally:
                self.process.kill()
            assert self.process.returncode == 0


NewProbe = Callable[..., Probe]


def shard_name(shard: int) -> str:
    return f"shard.{shard:05}.mds"


def write_shards(
    folder: Path, shards: list[list[bytes]], encoding: str, compressed: bool = False, hashed: bool = True
) -> None:
    """Writes a data set with the one column "tokens", from values that are encoded already."""

    def describe(name: str, content: bytes) -> dict[str, Any]:
        hashes = {"sha1": hashlib.sha1(content).hexdigest()} if hashed else {}
        return {"basename": name, "bytes": len(content), "hashes": hashes}

    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, values in enumerate(shards):
        samples = [struct.pack("<I", len(value)) + value for value in values]
        offsets = itertools.accumulate(map(len, samples), initial=4 * len(samples) + 8)
        raw = struct.pack(f"<{len(samples) + 2}I", len(samples), *offsets) + b"".join(samples)
        name, stored = (shard_name(number) + ".gz", gzip.compress(raw, mtime=0)) if compressed else (None, raw)
        (folder / (name or shard_name(number))).write_bytes(stored)
        entries.append(
            {
                "column_encodings": [encoding],
                "column_names": ["tokens"],
                "column_sizes": [None],
                "compression": "gz" if compressed else None,
                "format": "mds",
                "raw_data": describe(shard_name(number), raw),
                "samples": len(samples),
                "version": 2,
                "zip_data": name and describe(name, stored),
            }
        )
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))


def write_rows(folder: Path, shards: int = 3, first: int = 0, **options: bool) -> list[list[int]]:
    """Writes shards of one size, and returns their rows."""
    rows = [[first + row + i for i in range(ROW_LENGTH)] for row in range(shards * ROWS_PER_SHARD)]
    values = [struct.pack(f"<BB{ROW_LENGTH}i", 4, ROW_LENGTH, *row) for row in rows]
    groups = [values[start : start + ROWS_PER_SHARD] for start in range(0, len(rows), ROWS_PER_SHARD)]
    write_shards(folder, groups, "ndarray:int32", **options)
    return rows


def edit_entry(folder: Path, edit: Callable[[dict[str, Any]], object], shard: int = 0) -> None:
    index = json.loads((folder / "index.json").read_text())
    edit(index["shards"][shard])
    (folder / "index.json").write_text(json.dumps(index))


def move_shard(folder: Path, shard: int, name: str) -> None:
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / shard_name(shard)).rename(folder / name)
    edit_entry(folder, lambda entry: entry["raw_data"].update(basename=name), shard)
