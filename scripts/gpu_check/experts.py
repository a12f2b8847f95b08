"""A model with experts, beside the dense one with as many active weights, and beside transformers."""

import importlib.util
from collections.abc import Iterator

from .cases import DENSE, EXPERTS, EXPERTS_TARGET
from .peers import work
from .report import Record
from .runner import Attempt
from .training import arguments, sized, train
from .verdicts import NotRun

PHASE = "experts"
THEIR_MICRO = 8  # transformers keeps all logits


def dense_speed(attempt: Attempt) -> Iterator[Record]:
    yield train(attempt, DENSE).figures()


def speed(attempt: Attempt) -> Iterator[Record]:
    """Where the GPU's peak is not known, the rate stands in for the MFU: the FLOPs differ only by the routers."""
    trained = train(attempt, EXPERTS)
    figures = trained.figures() | {"expert_load": trained.steps[-1]["expert_load"]}
    for dense in attempt.session.report.passed(PHASE, DENSE.name):
        rate = "mfu" if "mfu" in dense else "tokens_per_s"
        figures |= {"of_dense": figures[rate] / dense[rate], "target": EXPERTS_TARGET}
    yield figures


def time_transformers(attempt: Attempt) -> Iterator[Record]:
    if importlib.util.find_spec("transformers") is None:
        raise NotRun("it needs transformers")
    run = sized(attempt, EXPERTS)
    plan = next(attempt.launch("trainer", "plan", *arguments(attempt, run, 1), "--gpu-memory=1000").records())
    job = {
        "model": run.name,
        "kind": "with transformers' experts",
        "config": plan["config"],
        "parameters": plan["parameters"],
        "micro": min(THEIR_MICRO, run.micro),
        "device": "cpu" if attempt.session.is_rehearsal else "cuda",
    }
    for record in work(attempt, [job]):
        for ours in attempt.session.report.passed(PHASE, run.name) if "tokens_per_s" in record else []:
            record["lead"] = ours["tokens_per_s"] / record["tokens_per_s"]
        yield record
