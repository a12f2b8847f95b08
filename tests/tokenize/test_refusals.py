"""What is malformed or unsupported is refused by name, and never crashes."""

from __future__ import annotations

import contextlib
import copy
import json
import random
import re
from collections.abc import Iterator
from typing import Any

import pytest
from asking import Probe, Refusal
from families import (
    STRUCTURES,
    Definition,
    add_token,
    assert_same_ids,
    byte_level,
    digits,
    make,
    metaspace,
    reference_ids,
    sequence,
    split,
    template,
)
from texts import awkward_texts

UNSUPPORTED = [
    ("version", "2.0", 'version: "2.0" is not supported'),
    ("model", None, "model: must be an object"),
    ("model.type", "Unigram", 'model.type: "Unigram" is not supported'),
    ("model.dropout", 0.1, "model.dropout: 0.1 is not supported"),
    ("model.end_of_word_suffix", "</w>", 'model.end_of_word_suffix: "</w>" is not supported'),
    ("model.continuing_subword_prefix", "##", 'model.continuing_subword_prefix: "##" is not supported'),
    ("model.vocab.a", 1 << 22, "model.vocab.a: must be a whole number from 0 to 4,194,303"),
    ("model.vocab.a", 0, "another token has the same id"),
    ("model.merges", [["a", "no such token"]], "model.merges[0]: both tokens"),
    ("model.merges", ["a b c"], "model.merges[0]: must be two tokens"),
    ("added_tokens", [{"id": 7, "content": "new token"}], "added_tokens[0].id: must be 1500"),
    ("added_tokens", [{"id": 1500, "content": "x" * 257}], "added_tokens[0].content: must have from 1 to 256"),
    ("added_tokens", [{"id": 1500, "content": " x", "rstrip": True}], "rstrip is not supported together"),
    ("normalizer", {"type": "Lowercase"}, 'normalizer.type: "Lowercase" is not supported'),
    ("normalizer", {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}, "only a String"),
    ("normalizer", {"type": "Prepend", "prepend": "ab"}, "only a single character"),
    ("normalizer", sequence("normalizers", *[{"type": "NFC"}] * 17), "at most 16"),
    ("pre_tokenizer", byte_level({"type": "Whitespace"}), 'pretokenizers[0].type: "Whitespace" is not supported'),
    ("pre_tokenizer", byte_level(byte_level()), "a step after ByteLevel"),
    ("pre_tokenizer", sequence("pretokenizers", digits(True), metaspace("always", True)), "Metaspace is not"),
    ("pre_tokenizer", metaspace("first", False), '"first" is not supported with a normalizer'),
    ("pre_tokenizer", split("a", "MergedWithNext"), 'behavior: "MergedWithNext" is not supported'),
    ("post_processor", {"type": "RobertaProcessing"}, '"RobertaProcessing" is not supported'),
    ("post_processor", template("A", "A"), "post_processor.single: must hold the sequence exactly once"),
    ("post_processor", template("<pad>", "A"), "post_processor.special_tokens.<pad>: must be an object"),
]
FOREIGN_SYNTAX = [
    r"\w+",
    r"\p{Han}",
    "(?i:ss)",
    "(?<=a)b",
    "^a",
    "a.",
    "[a[b]]",
    "[a&&b]",
    "a{1,3}+",
    "a{,3}",
    "(a+)+b",
]
BROKEN_SYNTAX = ["a*", "", "(a", "[a", "a\\", r"\p{L", "(*ACCEPT)a", "a" * 5000]


@pytest.mark.parametrize(("path", "value", "message"), UNSUPPORTED)
def test_unsupported_settings(probe: Probe, path: str, value: Any, message: str) -> None:
    definition = holder = make("qwen")
    *parents, key = path.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    with pytest.raises(Refusal, match=rf"^tokenizer\.json: .*{re.escape(message)}"):
        probe.load(definition)


@pytest.mark.parametrize("pattern", FOREIGN_SYNTAX + BROKEN_SYNTAX, ids=lambda pattern: pattern[:20])
def test_unsupported_patterns(probe: Probe, pattern: str) -> None:
    with pytest.raises(Refusal, match=r"^tokenizer\.json: pre_tokenizer\.pattern\.Regex: "):
        probe.load(make("gpt2") | {"pre_tokenizer": split(pattern)})


def test_a_pattern_that_backtracks_without_end_is_stopped(probe: Probe) -> None:
    probe.load(make("gpt2") | {"pre_tokenizer": split("(?:a|aa)" * 40 + "[bc]")})
    with pytest.raises(Refusal, match="Split pattern fails on this text"):
        probe.ask("encode", texts=["a" * 100])


def test_deep_nesting(probe: Probe) -> None:
    with pytest.raises(Refusal, match="^tokenizer.json: nested more than 32 deep"):
        probe.ask("load", definition='{"model": ' + "[" * 100_000)


def test_invalid_utf8_is_found_where_python_finds_it(probe: Probe) -> None:
    rng = random.Random(7)
    pieces = [bytes([byte]) for byte in b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5\xff"]
    pieces += [b"plain text", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf", b"\xf0\x8f\xbf\xbf"]
    pieces += [character.encode() for character in "a\x80\u07ff\u0800\ud7ff\ue000\U00010000\U0010ffff"] * 3
    for _ in range(3000):
        text = b"".join(rng.choices(pieces, k=rng.randrange(6)))
        expected = None
        try:
            text.decode()
        except UnicodeDecodeError as error:
            expected = error.start
        assert probe.ask("first_invalid_utf8", text=list(text)) == expected, text


def tiny(name: str) -> Definition:
    """So small that a mutation is as likely to hit the structure as the vocabulary."""
    definition = make(name) | {"added_tokens": []}
    tokens = ["<unk>", "<s>", "</s>", "a", "e", "Ġ", "▁", "<0x0A>", "Ġa", "▁a", "ae"]
    definition["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    definition["model"]["merges"] = [["Ġ", "a"], ["▁", "a"], ["a", "e"]]
    add_token(definition, "<s>", special=True)
    add_token(definition, "word", normalized=True)
    return definition


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(definition: Definition, rng: random.Random) -> None:
    everywhere = list(places(definition))
    holder, key = rng.choice(everywhere)
    donor, donor_key = rng.choice(everywhere)
    old = holder[key]
    choice = rng.random()
    if choice < 0.15:
        del holder[key]
    elif choice < 0.3:
        holder[key] = copy.deepcopy(donor[donor_key])
    elif choice < 0.7 and isinstance(old, bool):
        holder[key] = not old
    elif choice < 0.7 and isinstance(old, str):
        at = rng.randint(0, len(old))
        holder[key] = old[:at] + rng.choice(["", *"\\[](){}?+*|^-, aé\0"]) + old[at + rng.randrange(3) :]
    else:
        holder[key] = rng.choice([None, True, 0, 12, -1, 1 << 31, 1 << 64, 0.5, "", " ", [], {}, [[]]])


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_mutated_definition_is_refused_or_agrees_with_the_library(probe: Probe, name: str) -> None:
    rng = random.Random(name)
    original = tiny(name)
    texts = ["a ae word<s> a\n", *awkward_texts(seed=8, count=10)]
    compared = 0
    for _ in range(200):
        definition = copy.deepcopy(original)
        for _ in range(rng.randint(1, 2)):
            mutate(definition, rng)
        try:
            probe.load(definition)
        except Refusal as refusal:
            assert str(refusal).startswith("tokenizer.json: ")
            continue
        found = [answer["ids"] for answer in probe.ask("encode_in_parts", texts=texts, stride=1)]
        expected = None
        # The library, which has no exception type of its own, also insists on keys that do not affect ids.
        with contextlib.suppress(Exception):
            expected = reference_ids(definition, texts)
        if expected is not None:
            assert_same_ids(texts, found, expected)
            compared += 1
    assert compared > 0


def test_damaged_bytes_are_refused_by_origin(probe: Probe) -> None:
    rng = random.Random(9)
    original = json.dumps(tiny("llama3"), ensure_ascii=False).encode()
    refusals = []
    for _ in range(500):
        at = rng.randrange(len(original))
        rest = rng.choice([b"", original[at:], original[at + 1 :], original[at + 9 :]])
        try:
            probe.ask("load", definition=list(original[:at] + rng.randbytes(1) + rest))
        except Refusal as refusal:
            refusals.append(str(refusal))
    assert len(refusals) > 250
    assert all(refusal.startswith("tokenizer.json: ") for refusal in refusals)
