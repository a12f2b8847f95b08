#!/usr/bin/env python3
"""Answers a file of 64 prompts with `trainer sample` and with transformers' batched `generate`, greedily on the CPU.

It prints a Markdown table, and fails unless the texts are the same. trainer's time is that of the whole command, with
reading the model; transformers' is that of `generate` alone. OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import torch
import transformers

SUBJECTS = ["tides", "bread", "the Roman Empire", "prime numbers", "bicycles", "volcanoes", "jazz", "the human heart"]
QUESTIONS = [
    "Tell me about {}.",
    "Write a haiku about {}.",
    "Name one fact about {}, in a single short sentence.",
    "Explain {} to a child of six who has never been to school.",
    "What are three common mistakes that people make when they talk about {}?",
    "Give me a title for an essay on {}.",
    "I have an exam on {} tomorrow morning and have not begun to study. What should I learn first, and why?",
    "Translate into French: I would like to know more about {}.",
]


def processor_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(work: Callable[[], list[str]]) -> tuple[list[str], float, float]:
    """The texts, the seconds on the clock, and those of the processor."""
    clock, processor = time.perf_counter(), processor_seconds()
    return work(), time.perf_counter() - clock, processor_seconds() - processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", default=str(Path(__file__).resolve().parents[1] / "build" / "trainer"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    options = parser.parse_args()
    folder = huggingface_hub.snapshot_download(
        options.model, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
    )
    chats = [
        [{"role": "user", "content": question.format(subject)}]
        for subject, question in itertools.product(SUBJECTS, QUESTIONS)
    ]
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**{key: value[:2] for key, value in batch.items()}, max_new_tokens=2)  # brings the weights in
    tokens: list[int] = []

    def with_transformers() -> list[str]:
        ids = model.generate(**batch, do_sample=False, max_new_tokens=options.max_new_tokens)
        return list(tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))

    def with_trainer() -> list[str]:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            print(*(json.dumps({"messages": chat}) for chat in chats), sep="\n", file=file, flush=True)
            command = [options.trainer, "sample", folder, f"--prompts={file.name}", "--json", "--device=cpu"]
            output = subprocess.check_output(
                [*command, "--temperature=0", f"--max-new-tokens={options.max_new_tokens}"]
            )
        records = [json.loads(line) for line in output.splitlines()]
        tokens.extend(record["tokens"] for record in records)
        return [record["text"] for record in records]

    ours, theirs = timed(with_trainer), timed(with_transformers)
    title = f"{len(chats)} prompts, {sum(tokens):,} new tokens"
    print(f"| {title} | Seconds | Processor seconds | Tokens/s | To transformers |")
    print("|---|--:|--:|--:|--:|")
    for name, (_, clock, processor) in ("trainer sample", ours), ("transformers", theirs):
        print(f"| {name} | {clock:.1f} | {processor:.1f} | {sum(tokens) / clock:.0f} | {theirs[1] / clock:.2f} |")
    if differing := sum(one != other for one, other in zip(ours[0], theirs[0], strict=True)):
        sys.exit(f"benchmark: {differing} of the texts differ")
    print("\nAll texts are the same.")


if __name__ == "__main__":
    main()
