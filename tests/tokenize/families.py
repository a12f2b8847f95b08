"""Small tokenizers with the structure of each supported family, trained on the spot."""

from __future__ import annotations

import copy
import functools
import itertools
import json
from collections.abc import Iterable
from typing import Any

import pytest
from texts import EVERYDAY, awkward_texts

tokenizers = pytest.importorskip("tokenizers")

Definition = dict[str, Any]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
OWN_WORDS = r"\p{Lu}?[\p{Ll}\p{M}]++(?:'s)?|[一-龥]{2}|[\-!-/]+(?=\s)|(\n|\t)\s*?"
CHAT_MARKS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]


def sequence(key: str, *steps: Definition) -> Definition:
    return {"type": "Sequence", key: list(steps)}


def byte_level(*before: Definition, use_regex: bool = False, add_prefix_space: bool = False) -> Definition:
    last = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return sequence("pretokenizers", *before, last) if before else last


def split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def split_at(character: str, behavior: str = "MergedWithPrevious") -> Definition:
    return split("", behavior) | {"pattern": {"String": character}}


def cased_words(ending: str, numbers: str) -> str:
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{first}{LOWER}{second}{ending}" for first, second in ("*+", "+*")]
    return "|".join([*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


def digits(individual: bool) -> Definition:
    return {"type": "Digits", "individual_digits": individual}


def metaspace(scheme: str, splits: bool) -> Definition:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def template(*names: str) -> Definition:
    single = [{"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in names]
    special = {
        name: {"id": name, "ids": [index], "tokens": [name]} for index, name in enumerate(["<unk>", "<s>", "</s>"])
    }
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


LEGACY_SPACES = sequence(
    "normalizers", {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
)
FALLBACK = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
FALLBACK_DECODER = sequence(
    "decoders",
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
)

# Each is laid over a model that was trained on bytes or on characters, as its pre-tokenizer demands.
FAMILIES: dict[str, Definition] = {
    "gpt2": {"pre_tokenizer": byte_level(use_regex=True), "post_processor": byte_level()},
    "llama3": {
        "pre_tokenizer": byte_level(split(LLAMA3_WORDS)),
        "model": {"ignore_merges": True},
        "post_processor": sequence("processors", byte_level(), template("<s>", "A")),
    },
    "qwen": {"normalizer": {"type": "NFC"}, "pre_tokenizer": byte_level(split(QWEN_WORDS))},
    "smollm": {"pre_tokenizer": byte_level(digits(True), use_regex=True)},
    "llama2_legacy": {"normalizer": LEGACY_SPACES, "model": FALLBACK, "post_processor": template("<s>", "A", "</s>")},
    "llama2": {"pre_tokenizer": metaspace("first", False), "model": FALLBACK},
    "gemma": {
        "normalizer": LEGACY_SPACES["normalizers"][1],
        "pre_tokenizer": split_at(" "),
        "model": FALLBACK,
        "post_processor": template("<s>", "A"),
        "decoder": sequence("decoders", *FALLBACK_DECODER["decoders"][:3]),
    },
    "phi4": {
        "pre_tokenizer": byte_level(split(cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), "Removed", True))
    },
    "tekken": {"pre_tokenizer": byte_level(split(cased_words("", r"\p{N}"))), "model": {"ignore_merges": True}},
    "bytes": {"pre_tokenizer": byte_level(), "model": {"merges": []}},
}
VARIANTS: dict[str, Definition] = {
    "prefix_space": {
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": byte_level(use_regex=True, add_prefix_space=True),
    },
    "late_prefix_space": {"pre_tokenizer": byte_level(digits(True), use_regex=True, add_prefix_space=True)},
    "digit_runs": {"normalizer": {"type": "NFD"}, "pre_tokenizer": byte_level(digits(False))},
    "unsplit_whole_words": {"pre_tokenizer": byte_level(), "model": {"ignore_merges": True}},
    "inverted": {"pre_tokenizer": byte_level(split(LLAMA3_WORDS, "Removed", invert=True))},
    "only_digits": {"pre_tokenizer": byte_level(split(r"\p{N}+", "Removed", invert=True))},
    "after_characters": {"pre_tokenizer": byte_level(split_at(" "), split_at(".", "Isolated"), split_at("河"))},
    "after_digits": {"pre_tokenizer": byte_level(split(r"\p{N}+", "MergedWithPrevious"))},
    "own_pattern": {"pre_tokenizer": byte_level(split(OWN_WORDS))},
    "split_spaces": {"normalizer": {"type": "NFKD"}, "pre_tokenizer": metaspace("always", True), "model": FALLBACK},
    "unknowns": {"pre_tokenizer": metaspace("never", True), "model": {"unk_token": "<unk>", "ignore_merges": True}},
    "fused_unknowns": {"pre_tokenizer": metaspace("always", False), "model": {"unk_token": "<unk>", "fuse_unk": True}},
    "dropped_unknowns": {"normalizer": LEGACY_SPACES},
}
STRUCTURES = FAMILIES | VARIANTS


@functools.cache
def trained_model(on_bytes: bool) -> str:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    texts = [EVERYDAY] * 5 + awkward_texts(seed=0, count=300) + ["a" * 64, "7" * 64, " " * 64, "\n" * 8] * 5
    special = ["<unk>", "<s>", "</s>"]
    if on_bytes:
        # Unsplit, so that tokens span the places where each family splits, and a missed split changes the ids.
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        settings = {"special_tokens": special, "initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        texts = [text.replace(" ", "▁") for text in texts]
        settings = {"special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, max_token_length=9, show_progress=False, **settings)
    tokenizer.train_from_iterator(texts, trainer)
    return json.dumps(json.loads(tokenizer.to_str())["model"])


def add_token(definition: Definition, content: str, **flags: bool) -> None:
    vocab, added = definition["model"]["vocab"], definition["added_tokens"]
    next_id = len(vocab) + sum(token["content"] not in vocab for token in added)
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added.append({"id": vocab.get(content, next_id), "content": content} | plain | flags)


def make(name: str, odd_tokens: str | None = None) -> Definition:
    """`odd_tokens` asks for added tokens with every flag, sought in the "original" or the "normalized" text."""
    structure = json.loads(json.dumps(STRUCTURES[name]))
    on_bytes = "ByteLevel" in str(structure.get("pre_tokenizer"))
    model = json.loads(trained_model(on_bytes)) | structure.get("model", {})
    decoder = byte_level() if on_bytes else copy.deepcopy(FALLBACK_DECODER)
    definition = {"version": "1.0", "added_tokens": [], "decoder": decoder} | structure | {"model": model}
    for content in ["<unk>", "<s>", "</s>", *CHAT_MARKS]:
        add_token(definition, content, special=True)
    add_token(definition, "<|endoftext|>", special=True, normalized=True)
    if odd_tokens:
        flags = {
            "[L]": {"lstrip": True},
            "[R]": {"rstrip": True},
            "[LR]": {"lstrip": True, "rstrip": True},
            "word": {"single_word": True},
            "'S": {"single_word": True},
        }
        for content in [*flags, "[L", "wordy", "cafe\u0301", "河边", "a b"]:
            add_token(definition, content, normalized=odd_tokens == "normalized", **flags.get(content, {}))
    return definition


def reference(definition: Definition) -> Any:
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def bytes_alone(marks: Iterable[str] = ("<s>", "</s>")) -> Definition:
    """A tokenizer without merges, so that no token spans the edge of an answer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = {"type": "BPE", "vocab": {letter: index for index, letter in enumerate(alphabet)}, "merges": []}
    definition = {"added_tokens": [], "pre_tokenizer": byte_level(), "decoder": byte_level(), "model": model}
    for mark in marks:
        add_token(definition, mark, special=True)
    return definition


def with_targets_marked(tokenizer: Any, row: dict[str, list[int]]) -> str:
    runs = itertools.groupby(zip(row["ids"], row["labels"], strict=True), key=lambda pair: pair[0] == pair[1])
    texts = [(is_target, tokenizer.decode([pair[0] for pair in run], False)) for is_target, run in runs]
    return "".join(f"⟦{text}⟧" if is_target else text for is_target, text in texts)


def reference_ids(definition: Definition, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in reference(definition).encode_batch_fast(texts, add_special_tokens=False)]


def assert_same_ids(texts: list[str], found: list[list[int]], expected: list[list[int]]) -> None:
    """Reports the shortest text that differs: pytest would take minutes to compare them all."""
    wrong = [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs]
    if wrong:
        pytest.fail(f"{len(wrong)} of {len(texts)} texts differ, such as {min(wrong, key=len)[:200]!a}")
