"""Conversations get the ids of `apply_chat_template`, and labels on the assistant's part alone."""

from __future__ import annotations

import random
from typing import Any

import pytest
from asking import Probe, Refusal
from families import FAMILIES, Definition, make, reference
from texts import awkward

transformers = pytest.importorskip("transformers")
pytest.importorskip("jinja2")

Conversation = list[dict[str, str]]

ADVICE = 'set data.chat_template to "chatml" or "llama3"'
PIECES = ["<think>", "</think>", "\n", "\n\n", " ", "x", "<tool_response>", "</tool_response>", "<|im_start|>"]


def chatml(role: str, content: str) -> str:
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def llama3(role: str, content: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>"


def conversation(*turns: tuple[str, str]) -> Conversation:
    return [{"role": role, "content": content} for role, content in turns]


def conversations(seed: int, count: int) -> list[Conversation]:
    rng = random.Random(seed)

    def turn() -> tuple[str, str]:
        parts = [rng.choice(PIECES) if rng.random() < 0.6 else awkward(rng, 2) for _ in range(rng.randrange(6))]
        return rng.choice(["system", "user", "user", "assistant", "assistant"]), "".join(parts)

    return [conversation(*(turn() for _ in range(rng.randint(1, 6)))) for _ in range(count)]


def templated(definition: Definition, jinja: str) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=reference(definition), chat_template=jinja)


def expected_labels(library: Any, messages: Conversation, end_mark: str) -> list[int]:
    """Labels each token that reaches into a reply or its end mark, going by the library's offsets."""
    replies = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            render = library.apply_chat_template
            start = render([*messages[:index], message | {"content": ""}], tokenize=False).rindex(end_mark)
            replies.append((start, render(messages[: index + 1], tokenize=False).rindex(end_mark) + len(end_mark)))
    text = library.apply_chat_template(messages, tokenize=False)
    encoding = library(text, add_special_tokens=False, return_offsets_mapping=True)
    return [
        token if any(first < end and last > start for start, end in replies) else -100
        for token, (first, last) in zip(encoding["input_ids"], encoding["offset_mapping"])
    ]


@pytest.mark.parametrize(("name", "end_mark"), [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>")])
@pytest.mark.parametrize("family", ["llama3", "qwen", "smollm", "bytes"])
def test_ids_and_labels(probe: Probe, family: str, name: str, end_mark: str) -> None:
    definition = make(family) | {"post_processor": None}  # which would trim the offsets
    probe.load(definition)
    library = templated(definition, probe.ask("chat", name=name, conversations=[])["jinja"])
    for messages in conversations(seed=10, count=150):
        found = probe.ask("chat", name=name, conversations=[messages])
        assert found["ids"] == library.apply_chat_template(messages, return_dict=False), messages
        assert found["labels"] == expected_labels(library, messages, end_mark), messages
        prompt = library.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert found["prompts"] == prompt, messages


@pytest.mark.parametrize("name", ["chatml", "llama3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_own_template_is_recognised(probe: Probe, family: str, name: str) -> None:
    definition = make(family, "original")
    probe.load(definition)
    many = conversations(seed=11, count=30)
    named = probe.ask("chat", name=name, conversations=many)
    assert probe.ask("chat", jinja=named["jinja"], conversations=many) == named
    assert named["ids"] == sum(templated(definition, named["jinja"]).apply_chat_template(many, return_dict=False), [])
    assert all(label in (token, -100) for token, label in zip(named["ids"], named["labels"], strict=True))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", chatml("user", " Hi\n") + "<|im_start|>assistant\n"),
        ("llama3", "<|begin_of_text|>" + llama3("user", "Hi") + "<|start_header_id|>assistant<|end_header_id|>\n\n"),
    ],
)
def test_own_template_prompts_for_a_reply(probe: Probe, name: str, expected: str) -> None:
    probe.load(make("bytes"))
    library = templated(make("bytes"), probe.ask("chat", name=name, conversations=[])["jinja"])
    assert (
        library.apply_chat_template(conversation(("user", " Hi\n")), tokenize=False, add_generation_prompt=True)
        == expected
    )


DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
ASKED = ("user", "Why?")
REASONED = ("assistant", "<think>\nHm.\n</think>\n\nSo.")
TOOL_RESULT = ("user", "<tool_response>4</tool_response>")


@pytest.mark.parametrize(
    ("form", "given", "written"),
    [
        ("prompted", [ASKED], [("system", "Be brief."), ASKED]),
        ("prompted", [("system", ""), ASKED], [("system", ""), ASKED]),
        ("dated", [ASKED], [("system", DATES), ASKED]),
        ("dated", [("system", " Be kind. "), ASKED], [("system", DATES + "Be kind."), ASKED]),
        ("thinking", [ASKED, ("assistant", "\nSo.")], [ASKED, ("assistant", "<think>\n\n</think>\n\nSo.")]),
        ("thinking", [ASKED, ("assistant", "Hm.</think>So.")], [ASKED, REASONED]),
        ("thinking", [ASKED, REASONED, ASKED, REASONED], [ASKED, ("assistant", "So."), ASKED, REASONED]),
        ("thinking", [ASKED, REASONED, TOOL_RESULT], [ASKED, REASONED, TOOL_RESULT]),
        ("thinking", [REASONED], [("assistant", "So.")]),
    ],
)
def test_dialects(probe: Probe, form: str, given: list[tuple[str, str]], written: list[tuple[str, str]]) -> None:
    opening, mark_up = ("<|begin_of_text|>", llama3) if form == "dated" else ("", chatml)
    probe.load(make("bytes"))
    [expected] = probe.ask("encode", texts=[opening + "".join(mark_up(*turn) for turn in written)])
    assert probe.ask("chat", format=form, conversations=[conversation(*given)])["ids"] == expected


def test_an_outline_ignores_only_what_cannot_matter(probe: Probe) -> None:
    jinja = "{% if x %}{{ '<|im_start|>system\\nIt\\'s me.<|im_end|>\\n' }} {% endif %}{{ 'a\\n' }}"
    original = probe.ask("outline", jinja=jinja)
    assert original["default_system"] == "It's me."
    for same in [jinja + "\r\n", jinja.replace("{{ 'a\\n' }}", '{{"a\n"}}'), jinja.replace("me.", "you.")]:
        assert probe.ask("outline", jinja=same)["fingerprint"] == original["fingerprint"], same
    for other in [jinja + "\n\n", jinja.replace("} {", "}{"), jinja.replace("'a", "' a"), jinja.replace("f x", "fx")]:
        assert probe.ask("outline", jinja=other)["fingerprint"] != original["fingerprint"], other
    for unreadable in ["{{ 'a", "{{ 'a\\", "{% if", "{# a", "{{ '\\x41' }}"]:
        assert probe.ask("outline", jinja=unreadable) is None


def test_a_changed_template_is_refused(probe: Probe) -> None:
    probe.load(make("qwen"))
    jinja = probe.ask("chat", name="chatml", conversations=[])["jinja"]
    for at in [at for at, character in enumerate(jinja) if not character.isspace()]:
        with pytest.raises(Refusal, match=f"^chat_template.jinja: .*{ADVICE}"):
            probe.ask("chat", jinja=jinja[:at] + jinja[at + 1 :], conversations=[])


def test_what_cannot_be_rendered_is_refused(probe: Probe) -> None:
    probe.load(make("qwen"))
    with pytest.raises(Refusal, match='the role "tool" is not supported'):
        probe.ask("chat", name="chatml", conversations=[conversation(ASKED, ("tool", "4"))])
    with pytest.raises(Refusal, match="at least one message"):
        probe.ask("chat", name="chatml", conversations=[[]])
    with pytest.raises(Refusal, match=ADVICE):
        probe.ask("chat", name="alpaca", conversations=[])


def test_the_marks_must_be_tokens(probe: Probe) -> None:
    probe.load(make("qwen") | {"added_tokens": []})
    with pytest.raises(Refusal, match=r"needs the token <\|im_start\|>"):
        probe.ask("chat", name="chatml", conversations=[])

    definition = make("qwen")
    next(token for token in definition["added_tokens"] if token["content"] == "<|im_end|>")["single_word"] = True
    probe.load(definition)
    with pytest.raises(Refusal, match=r"does not keep every <\|im_end\|> as one token"):
        probe.ask("chat", name="chatml", conversations=[conversation(("assistant", "Yes"))])
