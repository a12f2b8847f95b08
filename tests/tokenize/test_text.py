"""Decoded text equals that of the `tokenizers` library."""

from __future__ import annotations

import itertools
import random

import pytest
from asking import Probe, Refusal
from families import FALLBACK_DECODER, STRUCTURES, Definition, make, metaspace, reference, reference_ids, sequence
from texts import EVERYDAY, awkward_texts

REPLACE, BYTE_FALLBACK, FUSE, STRIP = FALLBACK_DECODER["decoders"]
DECODERS = {
    "none": None,
    "empty": sequence("decoders"),
    "always": metaspace("always", True),
    "first": metaspace("first", False),
    "never": metaspace("never", True),
    "unstripped": sequence("decoders", REPLACE, BYTE_FALLBACK, FUSE),
    "unfused": sequence("decoders", metaspace("first", False), BYTE_FALLBACK),
    "stripped twice": sequence("decoders", REPLACE, BYTE_FALLBACK, FUSE, STRIP | {"start": 2}),
}


def compare(probe: Probe, definition: Definition) -> None:
    """On encoded texts, on parts of them that break characters, and on any ids at all."""
    library, rng = reference(definition), random.Random(0)
    whole = reference_ids(definition, [EVERYDAY, *awkward_texts(seed=6, count=200)])
    parts = [ids[rng.randrange(len(ids)) :][: rng.randrange(9)] for ids in whole * 2 if ids]
    limit = library.get_vocab_size() + 3
    pools = [range(limit), range(260), range(limit - 30, limit)]
    noise = [rng.choices(pool, k=rng.randrange(9)) for pool in pools for _ in range(200)]
    sequences = whole + parts + noise
    probe.load(definition)
    for skip in (False, True):
        for ids, found in zip(sequences, probe.ask("decode", sequences=sequences, skip=skip), strict=True):
            assert found["text"] == library.decode(ids, skip_special_tokens=skip), ids
            assert "".join(bytes(piece).decode() for piece in found["pieces"]) == found["text"], ids


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_structure(probe: Probe, name: str) -> None:
    compare(probe, make(name, "original"))


@pytest.mark.parametrize("name", ["qwen", "llama2", "llama2_legacy", "split_spaces"])
def test_added_tokens_that_are_normalized(probe: Probe, name: str) -> None:
    compare(probe, make(name, "normalized"))


@pytest.mark.parametrize("name", DECODERS)
def test_other_decoders(probe: Probe, name: str) -> None:
    compare(probe, make("llama2") | {"decoder": DECODERS[name]})


def test_a_character_comes_with_its_last_byte(probe: Probe) -> None:
    probe.load(make("bytes"))
    [found] = probe.ask("decode", sequences=reference_ids(make("bytes"), ["a€é"]), skip=True)
    assert [bytes(piece).decode() for piece in found["pieces"]] == ["a", "", "", "€", "", "é", ""]


def test_broken_bytes_are_replaced_as_python_does(probe: Probe) -> None:
    edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xf0\xf4\xf5"
    texts = [list(text) for text in itertools.product(edges, repeat=4)]
    assert probe.ask("with_valid_utf8", texts=texts) == [bytes(text).decode(errors="replace") for text in texts]


@pytest.mark.parametrize(
    ("decoder", "key"),
    [
        ({"type": "WordPiece", "prefix": "##", "cleanup": True}, r"decoder\.type"),
        (sequence("decoders", BYTE_FALLBACK, REPLACE), r"decoders\[1\]\.type"),
        (sequence("decoders", REPLACE, STRIP), r"decoders\[1\]\.type"),
        (sequence("decoders", FUSE, STRIP | {"stop": 1}), r"decoders\[1\]\.stop"),
        (REPLACE | {"pattern": {"Regex": "▁+"}}, r"decoder\.pattern"),
        (REPLACE | {"pattern": {"String": ""}}, r"decoder\.pattern"),
    ],
)
def test_an_unsupported_decoder_is_refused_only_for_decoding(probe: Probe, decoder: Definition, key: str) -> None:
    probe.load(make("llama2") | {"decoder": decoder})
    with pytest.raises(Refusal, match=f"^tokenizer.json: .*{key}"):
        probe.ask("decode", sequences=[], skip=True)
