"""Scores a file of multiple-choice questions with trainer and with lm-evaluation-harness, on the CPU in fp32.

It prints each one's accuracies and its rate, without the time for starting and loading the model. It fails if the
accuracies differ. Run it with a Python that has lm-eval, on a machine that is doing nothing else.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM


@dataclass(frozen=True)
class Result:
    accuracies: tuple[float, float]
    seconds: float
    processor_seconds: float


def timed(score: Callable[[], tuple[float, float]]) -> Result:
    began, used = time.perf_counter(), sum(os.times()[:4])
    accuracies = score()
    return Result(accuracies, time.perf_counter() - began, sum(os.times()[:4]) - used)


def with_trainer(options: argparse.Namespace, count: int) -> Result:
    def score(samples: int) -> tuple[float, float]:
        command = [options.trainer, "eval", options.model, "--data", options.data, "--device", "cpu", "--json"]
        threads = {"OMP_NUM_THREADS": str(options.threads)}
        output = subprocess.check_output([*command, f"--set=eval.samples={samples}"], env=os.environ | threads)
        (record,) = (record for record in map(json.loads, output.splitlines()) if record["event"] == "eval")
        return record["accuracy"], record["accuracy_norm"]

    whole, start = timed(lambda: score(count)), timed(lambda: score(1))
    return Result(whole.accuracies, whole.seconds - start.seconds, whole.processor_seconds - start.processor_seconds)


def with_harness(options: argparse.Namespace, questions: list[Any]) -> Result:
    torch.set_num_threads(options.threads)
    model = HFLM(options.model, device="cpu", dtype="float32", batch_size=options.batch)
    config = {
        "task": "questions",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(questions)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "num_fewshot": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    tasks = {"questions": ConfigurableTask(config=config)}

    def score() -> tuple[float, float]:
        figures = lm_eval.evaluate(model, tasks, bootstrap_iters=0, log_samples=False)["results"]["questions"]
        return figures["acc,none"], figures["acc_norm,none"]

    return timed(score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL of query, choices and gold")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainer", default=str(Path(__file__).resolve().parents[1] / "build/trainer"))
    parser.add_argument("--questions", type=int, default=100, help="from the start of the file")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--batch", type=int, default=16, help="the harness's")
    options = parser.parse_args()
    questions = [json.loads(line) for line in Path(options.data).read_text().split("\n") if line][: options.questions]

    theirs = with_harness(options, questions)
    ours = with_trainer(options, len(questions))
    print("| | accuracy | accuracy_norm | Questions a second | A second of processor time |\n|---|---|---|---|---|")
    for name, result in ("trainer", ours), ("lm-evaluation-harness", theirs):
        figures = [*result.accuracies, len(questions) / result.seconds, len(questions) / result.processor_seconds]
        print(f"| {name} | {' | '.join(f'{figure:.3g}' for figure in figures)} |")
    if any(abs(one - other) > 1e-9 for one, other in zip(ours.accuracies, theirs.accuracies)):
        sys.exit("error: the accuracies differ")


if __name__ == "__main__":
    main()
