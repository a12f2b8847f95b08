"""Streams, as the gzip and zstd programs write them."""

import random
import struct
import subprocess
from pathlib import Path

import pytest
from driving import Probe, Refusal
from servers import program

# Several blocks long even when compressed, and ends in a part that expands a thousandfold.
TEXT = random.Random(0).randbytes(300_000).hex().encode() + bytes(1_000_000)


def compress(tool: str, content: bytes, *options: str) -> bytes:
    command = [program(tool, f"apt-get install {tool}"), "-c", *options]
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def expand(probe: Probe, folder: Path, stored: bytes, block_bytes: int = 1 << 16) -> bytes:
    (folder / "stored").write_bytes(stored)
    result = probe("expand", folder / "stored", folder / "expanded", block_bytes)
    expanded = (folder / "expanded").read_bytes()
    assert result == {"compressed": expanded != stored, "file_bytes": len(stored)}
    return expanded


@pytest.mark.parametrize("content", [b"", b"\x1f", b"P*M", TEXT], ids=len)
def test_a_plain_file_is_passed_through(probe: Probe, tmp_path: Path, content: bytes) -> None:
    assert expand(probe, tmp_path, content) == content


@pytest.mark.parametrize("tool", ["gzip", "zstd"])
@pytest.mark.parametrize("parts, block_bytes", [([b""], 9), ([b"one", b"", b"two"], 1), ([TEXT, TEXT], 4099)])
def test_every_member_is_read(probe: Probe, tmp_path: Path, tool: str, parts: list[bytes], block_bytes: int) -> None:
    stored = b"".join(compress(tool, part) for part in parts)
    assert expand(probe, tmp_path, stored, block_bytes) == b"".join(parts)


def test_skippable_frames_are_skipped(probe: Probe, tmp_path: Path) -> None:
    skippable = struct.pack("<II3s", 0x184D2A53, 3, b"abc")
    assert expand(probe, tmp_path, skippable + compress("zstd", b"text") + skippable) == b"text"


@pytest.mark.parametrize("tool", ["gzip", "zstd"])
def test_a_broken_file_is_refused(probe: Probe, tmp_path: Path, tool: str) -> None:
    stored = compress(tool, TEXT)
    for end in [4, 1 << 17, len(stored) - 1]:
        with pytest.raises(Refusal, match="stored: truncated"):
            expand(probe, tmp_path, stored[:end])
    for damaged in [stored[:5000] + bytes(9) + stored[5009:], stored + b"trailing text"]:
        with pytest.raises(Refusal, match=f"stored: damaged {tool}"):
            expand(probe, tmp_path, damaged)


def test_memory_is_bounded(probe: Probe, tmp_path: Path) -> None:
    with pytest.raises(Refusal, match="without --long"):
        expand(probe, tmp_path, compress("zstd", b"text", "--long=28"))
