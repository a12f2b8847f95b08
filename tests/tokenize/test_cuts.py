"""A document that is cut where `next_cut` allows keeps its ids."""

from __future__ import annotations

import itertools

import pytest
from asking import Probe, Refusal
from families import FAMILIES, STRUCTURES, assert_same_ids, make
from texts import EVERYDAY, UNSEEN, awkward_texts


@pytest.mark.parametrize("odd_tokens", [None, "original", "normalized"])
@pytest.mark.parametrize("name", STRUCTURES)
def test_parts_have_the_ids_of_the_whole(probe: Probe, name: str, odd_tokens: str | None) -> None:
    texts = [EVERYDAY, *awkward_texts(seed=6, count=1000)]
    probe.load(make(name, odd_tokens))
    whole = probe.ask("encode", texts=texts)
    for stride in (1, 7):
        parts = probe.ask("encode_in_parts", texts=texts, stride=stride)
        assert_same_ids(texts, [answer["ids"] for answer in parts], whole)


@pytest.mark.parametrize("kind", UNSEEN)
@pytest.mark.parametrize("name", FAMILIES)
def test_ordinary_text_has_a_cut_in_every_sentence(probe: Probe, name: str, kind: str) -> None:
    sentence = UNSEEN[kind]
    probe.load(make(name))
    [answer] = probe.ask("encode_in_parts", texts=[sentence * 5], stride=1)
    assert max(end - begin for begin, end in itertools.pairwise([0, *answer["ends"]])) <= len(sentence.encode())


def test_an_unknown_pattern_allows_no_cut(probe: Probe) -> None:
    probe.load(make("own_pattern"))
    [answer] = probe.ask("encode_in_parts", texts=[EVERYDAY], stride=1)
    assert answer["ends"] == [len(EVERYDAY.encode())]


@pytest.mark.parametrize("name", FAMILIES)
def test_cuts_may_be_sought_before_the_text_is_checked(probe: Probe, name: str) -> None:
    probe.load(make(name))
    with pytest.raises(Refusal, match="not UTF-8 at byte 8"):
        probe.ask("encode_in_parts", texts=[list(b"one two \xe4\xb8 \x80\x80\x80\x80\x80 x\xf0")], stride=1)
