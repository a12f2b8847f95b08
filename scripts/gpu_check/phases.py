"""The phases in their order: each one's share of the time, its cases, and its table in the report."""

from functools import partial

from . import adapters, cases, experiments, experts, nvidia_tools, peers, speeds
from .ranks import SharedGpu
from .report import Table
from .runner import Case, Lane, Phase
from .tests import run_test


def rates() -> list[Lane]:
    return [[Case("Rates", speeds.rates)]]


def models() -> list[Lane]:
    return [[Case(run.name, partial(speeds.speed, run), limit_s=60) for run in cases.MODELS]]


def checks() -> list[Lane]:
    return [
        *([Case(f"{peer.model.name}, torch.compile", partial(peers.fill_cache, peer))] for peer in cases.PEERS),
        *(SharedGpu(sharing).lane() for sharing in cases.SHARINGS),
        *([Case(test.name, partial(run_test, test), test.limit_s) for test in tests] for tests in cases.TESTS),
    ]


def operations() -> list[Lane]:
    return [[Case(run.name, partial(speeds.operations, run), limit_s=30) for run in cases.MODELS]]


def variants() -> list[Lane]:
    generating = [
        Case(f"{case.model.name}, generating", partial(speeds.generating, case), 30) for case in cases.GENERATING
    ]
    return [generating + [Case(run.name, partial(speeds.speed, run), limit_s=30) for run in cases.VARIANTS]]


def offloading() -> list[Lane]:
    return [[Case(cases.OFFLOADED.name, partial(speeds.speed, cases.OFFLOADED))]]


def pytorch() -> list[Lane]:
    return [[Case("PyTorch", peers.time_peers)]]


def lora() -> list[Lane]:
    ours = [Case(case.run.name, partial(adapters.speed, case), limit_s=50) for case in cases.ADAPTED]
    return [[*ours, Case("PEFT", adapters.time_peft)]]


def families() -> list[Lane]:
    ours = [Case(peer.model.name, partial(speeds.speed, peer.model), limit_s=25) for peer in cases.FAMILIES]
    return [[*ours, Case("transformers", peers.time_transformers)]]


def mixtures() -> list[Lane]:
    ours = [
        Case(cases.DENSE.name, experts.dense_speed, limit_s=10),
        Case(cases.EXPERTS.name, experts.speed, limit_s=20),
    ]
    return [[*ours, Case("transformers' experts", experts.time_transformers)]]


def sweep() -> list[Lane]:
    return [[Case("The sweep", experiments.sweep)]]


def comparisons() -> list[Lane]:
    lane = []
    for run in cases.EXPERIMENT_RUNS:
        compare = experiments.Comparisons(run).compare
        lane += [Case(f"{run.name}, {each.name}", partial(compare, each), limit_s=25) for each in cases.EXPERIMENTS]
    return [lane]


def ncu() -> list[Lane]:
    return [[Case("ncu", nvidia_tools.profile_kernels)]]


def sanitizers() -> list[Lane]:
    under_tools = [[Case(each.name, partial(nvidia_tools.sanitize, each))] for each in cases.SANITIZERS]
    return [[Case("The small cases alone", nvidia_tools.small_cases)], *under_tools]


CLOCKS = {"MHz": "{mhz:.0f}", "W": "{watts:.0f}"}
SUMMARY = {"Result": "{summary}"}
RATES = {"GB/s": "{gb_per_s:,.0f}", "TFLOP/s": "{tflop_per_s:,.0f}"} | CLOCKS
SPEEDS = {
    "Micro": "{micro}",
    "Tokens/s": "{tokens_per_s:,.0f}",
    "To plain": "{to_plain:.3f}",
    "MFU": "{mfu:.1%}",
    "Loss": "{loss:.4f}",
    "Plain loss": "{plain_loss:.4f}",
    "Update ms": "{optimizer_ms:.1f}",
    "Token ms": "{token_ms:.3f}",
} | CLOCKS
OPERATIONS = {
    "Operation": "{operation}",
    "Shape": "{shape}",
    "Calls": "{calls}",
    "ms each": "{ms:.3f}",
    "Share": "{share:.1%}",
    "TFLOP/s": "{tflop_per_s:,.0f}",
}
PYTORCH = {
    "Micro": "{micro}",
    "Tokens/s": "{tokens_per_s:,.0f}",
    "Our lead": "{lead:.2f}",
    "Forward ms": "{forward_ms:.3f}",
    "Ours forward": "{our_forward_ms:.3f}",
    "Backward ms": "{backward_ms:.3f}",
    "Ours backward": "{our_backward_ms:.3f}",
}
EXPERTS = {"Of the dense MFU": "{of_dense:.0%}", "Target": "{target:.0%}", "Busiest expert": "{expert_load:.2f}"}
SWEEP = {
    "Candidates": "{candidates}",
    "Unrepeatable": "{unrepeatable}",
    "Heuristic ms": "{heuristic_ms:.3f}",
    "Best ms": "{best_ms:.3f}",
    "Gain": "{gain:+.1%}",
    "TFLOP/s": "{tflop_per_s:,.0f}",
}
EXPERIMENTS = {
    "Tokens/s": "{b[tokens_per_s]:,.0f}",
    "Gain": "{gain:+.1%}",
    "Noise": "{noise:.1%}",
    "Loss": "{b[loss]:.4f}",
    "Loss without": "{a[loss]:.4f}",
    "Bits": "{bits}",
}
NCU = {
    "Time": "{metrics[Duration]}",
    "Compute": "{metrics[Compute (SM) Throughput]}",
    "Memory": "{metrics[Memory Throughput]}",
    "Occupancy": "{metrics[Achieved Occupancy]}",
    "Registers": "{metrics[Registers Per Thread]}",
}

PHASES = [
    Phase("rates", 15, rates, Table("The GPU", RATES)),
    Phase("models", 85, models, Table("Training", SPEEDS)),
    Phase("checks", 75, checks, Table("Checks", SUMMARY, is_brief=False)),
    Phase("operations", 30, operations, Table("Time by operation", OPERATIONS, is_brief=False)),
    Phase("variants", 40, variants, Table("Variants", SPEEDS)),
    Phase("pytorch", 60, pytorch, Table("PyTorch", PYTORCH)),
    Phase("adapters", 50, lora, Table("LoRA", SPEEDS | PYTORCH)),
    Phase("families", 35, families, Table("Other families", SPEEDS | PYTORCH)),
    Phase(experts.PHASE, 25, mixtures, Table("Experts", SPEEDS | EXPERTS | PYTORCH)),
    Phase("sweep", 25, sweep, Table("GEMM", SWEEP, is_brief=False)),
    Phase("experiments", 60, comparisons, Table("Experiments", EXPERIMENTS)),
    Phase("ncu", 15, ncu, Table("Kernel under ncu", NCU, is_brief=False)),
    Phase("sanitizers", 25, sanitizers, Table("compute-sanitizer", SUMMARY, is_brief=False)),
    Phase("offloading", 240, offloading, Table("Offloading", SPEEDS)),
]
ON_REQUEST = ["offloading"]  # it needs far more time, host memory and disk than the others
TIMED = [
    "rates",
    "models",
    "operations",
    "variants",
    "pytorch",
    "adapters",
    "families",
    "experts",
    "sweep",
    "experiments",
]
