"""Ids equal those of the `tokenizers` library."""

from __future__ import annotations

import itertools
import random
import unicodedata

import pytest
from asking import Probe
from families import FAMILIES, STRUCTURES, Definition, assert_same_ids, make, reference, reference_ids
from texts import COMBINING, EVERYDAY, awkward, awkward_texts


def compare(probe: Probe, definition: Definition, texts: list[str]) -> None:
    probe.load(definition)
    assert_same_ids(texts, probe.ask("encode", texts=texts), reference_ids(definition, texts))


@pytest.mark.parametrize("odd_tokens", [None, "original", "normalized"])
@pytest.mark.parametrize("name", STRUCTURES)
def test_mixed_text(probe: Probe, name: str, odd_tokens: str | None) -> None:
    compare(probe, make(name, odd_tokens), [EVERYDAY, *awkward_texts(seed=1, count=1000)])


@pytest.mark.parametrize("name", FAMILIES)
def test_vocabulary_and_affixes(probe: Probe, name: str) -> None:
    definition = make(name)
    library = reference(definition)
    tokens = [*library.get_vocab(), "no such token"]
    probe.load(definition)
    found = probe.ask("describe", tokens=tokens)
    assert found["ids"] == [library.token_to_id(token) for token in tokens]
    assert found["vocab"] == max(library.get_vocab().values()) + 1
    assert found["prefix"] + probe.ask("encode", texts=["Hi"])[0] + found["suffix"] == library.encode("Hi").ids


def test_old_spelling_of_the_model(probe: Probe) -> None:
    definition = make("gpt2")
    model = definition["model"]
    model["merges"] = ["#version: 0.2", *(" ".join(pair) for pair in model["merges"])]
    model["continuing_subword_prefix"] = model["end_of_word_suffix"] = ""
    del model["type"], definition["pre_tokenizer"]["use_regex"]
    compare(probe, definition, awkward_texts(seed=2, count=300))


@pytest.mark.parametrize("name", ["llama3", "llama2"])
def test_merges_out_of_order_repeated_and_missing(probe: Probe, name: str) -> None:
    definition = make(name)
    merges = definition["model"]["merges"]
    merges[:] = random.Random(3).choices(merges, k=2 * len(merges))
    compare(probe, definition, [EVERYDAY, *awkward_texts(seed=3, count=1000)])


@pytest.mark.parametrize(("name", "token"), [("smollm", "Ā"), ("llama2", "<0xE2>")])
def test_a_byte_without_a_token(probe: Probe, name: str, token: str) -> None:
    definition = make(name)
    model = definition["model"]
    for spelling in [spelling for spelling in model["vocab"] if token in spelling]:
        index = model["vocab"].pop(spelling)
        model["vocab"][f"unused {index}"] = index
    model["merges"] = [pair for pair in model["merges"] if token not in "".join(pair)]
    compare(probe, definition, ["th\x00e", "∑∑𝔸∑a∑", *awkward_texts(seed=4, count=1000)])


def test_truncation_and_padding_are_ignored(probe: Probe) -> None:
    library = reference(make("gpt2"))
    expected = library.encode(EVERYDAY).ids
    library.enable_truncation(4)
    library.enable_padding(length=5000)
    probe.ask("load", definition=library.to_str())
    assert probe.ask("encode", texts=[EVERYDAY]) == [expected]


@pytest.mark.parametrize("members", [r"\p{L}", r"\p{N}", r"\s", r"[\p{Lu}\p{Lo}]", r"[\p{Ll}\p{Lm}\p{M}]"])
def test_classes_over_all_code_points(probe: Probe, members: str) -> None:
    definition = make("only_digits")
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = f"{members}+"
    # The planes from 4 on have no letters, numbers or spaces.
    compare(probe, definition, ["".join(map(chr, itertools.chain(range(0xD800), range(0xE000, 0x40000))))])


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(probe: Probe, form: str) -> None:
    affected = [c for c in map(chr, range(0x30000)) if unicodedata.combining(c) or unicodedata.decomposition(c)]
    texts = [f"{c} a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}" for c in affected]
    texts += map("".join, itertools.product(COMBINING, repeat=3))
    batches = [" ".join(texts[start : start + 20]) for start in range(0, len(texts), 20)]
    compare(probe, make("bytes") | {"normalizer": {"type": form}}, batches)


@pytest.mark.parametrize("name", ["gpt2", "qwen", "llama2"])
def test_long_runs(probe: Probe, name: str) -> None:
    compare(probe, make(name, "original"), [unit * 50_000 + "x" for unit in ["a", "7", " ", " \n", "\u0301\u0323"]])


@pytest.mark.parametrize("unit", [" ", "\u0301\u0323"])
def test_runs_too_long_for_quadratic_work_or_a_default_limit(probe: Probe, unit: str) -> None:
    definition = make("qwen", "original")
    definition["model"]["merges"] = []
    text = "|" + unit * (2_000_000 // len(unit.encode())) + "x"
    probe.load(definition)
    assert len(probe.ask("encode", texts=[text])[0]) == len(text.encode())


def test_one_thread_serves_two_tokenizers(probe: Probe) -> None:
    definition = make("gpt2")
    compare(probe, definition, [EVERYDAY])
    del definition["model"]["merges"][100:]
    compare(probe, definition, [EVERYDAY])


def test_many_threads_share_one_tokenizer(probe: Probe) -> None:
    definition = make("qwen")
    texts = [awkward(random.Random(5), 20_000)]
    expected = reference_ids(definition, texts)
    probe.load(definition)
    for found in probe.ask("encode_on_threads", texts=texts, threads=4):
        assert_same_ids(texts, found, expected)
