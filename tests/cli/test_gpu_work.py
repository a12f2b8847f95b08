"""What a step asks of a GPU, by the simulator's counts and by the PTX in the binary."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from runs import BF16_GRADIENT_ERROR, TRAINER, assert_close, assert_gradients, merged, untimed

SMALL = {"layers": 2, "width": 32, "heads": 1}


def counted(lab, config, ranks, **simulator):
    """A run, and the simulator's report of each of its ranks."""
    report = lab.path("report")
    run = lab.run(config, ranks=ranks, env={"GPUSIM_REPORT": str(report)} | simulator)
    reports = [json.loads(path.read_text()) for path in sorted(lab.folder.glob(f"{report.name}*"))]
    assert len(reports) == ranks
    return run, reports


@pytest.mark.parametrize(
    "changes",
    [{"batch": {"micro": 2}}, {"batch": {"micro": 1}}, {"batch": {"micro": 1}, "exact": True}],
    ids=["whole", "accumulated", "exact"],
)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_waits_once_and_allocates_nothing(lab, family, ranks, changes):
    """A report covers a whole process, so two steps are the difference between two runs."""
    config = lab.config(precision="bf16", model=SMALL | {"type": family}, batch={"global": 2 * ranks})
    short, long = (counted(lab, merged(config, changes | {"duration": steps}), ranks)[1] for steps in (2, 4))
    for before, after in zip(short, long):
        assert after["kernels"]["total"]["calls"] > before["kernels"]["total"]["calls"]
        assert after["host_waits"] - before["host_waits"] == 2
        assert after["allocations"] == before["allocations"]


@pytest.mark.parametrize("shard", ["gradients", "weights"])
def test_so_does_a_sharded_step_with_a_round_that_one_replica_sits_out(lab, shard):
    config = lab.config(precision="bf16", model=SMALL, batch={"global": 3, "micro": 1}, parallel={"shard": shard})
    short, long = (counted(lab, config | {"duration": steps}, 2)[1] for steps in (1, 3))
    for before, after in zip(short, long):
        assert after["host_waits"] - before["host_waits"] == 2
        assert after["allocations"] == before["allocations"]


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_sharded_weights_send_at_most_half_as_much_again(lab, precision):
    def of_a_step(shard):
        config = lab.config(
            precision=precision, model=SMALL | {"layers": 4}, batch={"global": 2, "micro": 1}, polyak=None
        )
        reports = (
            counted(lab, config | {"duration": steps, "parallel": {"shard": shard}}, 2)[1][0] for steps in (1, 2)
        )
        before, after = (
            sum(
                work["global_bytes_used"] for name, work in report["library_calls"]["by_name"].items() if "nccl" in name
            )
            for report in reports
        )
        return after - before

    plain = of_a_step("optimizer")
    assert 0 < plain < of_a_step("weights") <= 1.5 * plain


def test_a_unit_travels_while_its_neighbour_is_computed(lab):
    """A block has four matrices. Each makes one product in the forward pass, and two in the backward pass."""
    layers, trace = 4, lab.path("trace")
    model = SMALL | {"type": "llama", "layers": layers}
    config = lab.config(precision="bf16", duration=1, model=model, batch={"global": 2, "micro": 1}, polyak=None)
    lab.run(config | {"parallel": {"shard": "weights"}}, ranks=2, env={"GPUSIM_TRACE": str(trace)})
    work = [json.loads(line) for line in min(lab.folder.glob(f"{trace.name}.*")).read_text().splitlines()]

    def products_beside(collective):
        """For each such collective, the products that were queued after it and do not wait for its end."""
        ends = [index for index, piece in enumerate(work) if piece["name"] == collective][1::2]
        return [
            sum(
                "cublas" in later["name"]
                and later["after"][work[end]["stream"]] <= work[end]["after"][work[end]["stream"]]
                for later in work[end:]
            )
            for end in ends
        ]

    # The vectors, the embedding and the first block have no product before them. The last block is still there when
    # the backward pass begins.
    assert products_beside("ncclAllGather") == [0, 0, 0] + layers * [4] + (layers - 1) * [8]
    of_head_and_blocks = products_beside("ncclReduceScatter")[:layers]
    assert min(of_head_and_blocks) >= 8


def calls(report, name):
    return sum(work["calls"] for kernel, work in report["kernels"]["by_name"].items() if name in kernel)


def test_exact_converts_once_for_each_group(lab):
    config = lab.config(precision="bf16", model=SMALL, batch={"global": 4, "micro": 1}, exact=True, duration=1)
    reports = (counted(lab, merged(config, {"batch": {"group": group}}), 1)[1][0] for group in (1, 2, 4))
    buckets = SMALL["layers"] + 2
    assert [calls(report, "add_fixed_point") for report in reports] == [4 * buckets, 2 * buckets, 0]


def test_muon_iterates_once_for_each_shape(lab):
    config = lab.config(precision="bf16", model=SMALL | {"layers": 3}, batch={"global": 1}, duration=1)
    [report] = counted(lab, merged(config, {"optimizer": {"type": "muon", "ns_steps": 5}}), 1)[1]
    assert calls(report, "combine") == 4 * 5 * 2  # GPT-2's blocks have four shapes


@pytest.mark.parametrize("capability", ["8.0", "9.0"])
def test_decoding_waits_once_in_16_tokens_and_launches_a_graph_for_each(lab, capability):
    text = lab.path("text.txt")
    text.write_text("abcdefgh" * 20)
    config = lab.config(str(text), duration=1, precision="bf16", batch={"global": 1}, data={"seq_len": 60})
    model = lab.run(config | {"model": SMALL | {"type": "llama"}, "device": "cpu", "precision": "fp32"}).output

    def sample(tokens):
        report = lab.path("report")
        options = ["--device", "cuda", "--precision", "bf16", "--temperature", "0", "--max-new-tokens", str(tokens)]
        simulator = {"GPUSIM_REPORT": str(report), "GPUSIM_COMPUTE_CAPABILITY": capability}
        subprocess.run([TRAINER, "sample", model, "--prompt", "a", *options], env=os.environ | simulator, check=True)
        return json.loads(report.read_text())

    def launches(report):
        return report["kernels"]["total"]["calls"] + report["library_calls"]["total"]["calls"] - report["graph_nodes"]

    short, long = sample(17), sample(49)
    assert calls(long, "draw_tokens") - calls(short, "draw_tokens") == 32
    assert long["host_waits"] - short["host_waits"] == 2
    assert long["copies"]["total"]["calls"] - short["copies"]["total"]["calls"] == 4
    assert long["graph_launches"] - short["graph_launches"] == 32
    assert launches(long) == launches(short)
    assert long["allocations"] == short["allocations"]


@pytest.mark.parametrize("capability, work", [("8.0", "warp_instructions"), ("9.0", "warpgroup_products")])
def test_a_window_of_512_over_4096_tokens_takes_at_most_30_percent_of_the_work(tmp_path, capability, work):
    """Hopper's work is its products: among all instructions, a whole `wgmma` would count as little as an addition."""

    def count(case):
        report = tmp_path / "report.json"
        simulator = {"GPUSIM_REPORT": str(report), "GPUSIM_COMPUTE_CAPABILITY": capability}
        program = Path(TRAINER).parent / "tests/kernels/kernel_tests"
        subprocess.run([program, f"4096 tokens {case}"], env=os.environ | simulator, check=True)
        return json.loads(report.read_text())["kernels"]["total"][work]

    assert 0 < count("in windows of 512") <= 0.3 * count("without a window")


def test_the_step_that_the_docs_count_has_no_more_launches_or_bytes():
    script = Path(__file__).parents[2] / "scripts" / "gpu-counts"
    tables = subprocess.check_output([sys.executable, script, "--build", Path(TRAINER).parent], text=True)
    calls = {name: int(count) for name, count in re.findall(r"^\| ([\w ]+) \| (\d+) \|", tables, re.MULTILINE)}
    copies = sum(count for name, count in calls.items() if name.startswith(("copy ", "memset")))
    assert calls["column_sums"] == 1 and sum(calls.values()) - copies <= 55 and copies <= 4, tables
    assert float(re.search(r"copies; ([\d.]+) MB", tables)[1]) <= 134.1, tables


def test_nor_has_that_step_with_an_adapter():
    script = Path(__file__).parents[2] / "scripts" / "gpu-counts"
    tables = subprocess.check_output([sys.executable, script, "--build", Path(TRAINER).parent, "--lora={}"], text=True)
    calls, megabytes = re.search(r"(\d+) launches.*; ([\d.]+) MB.* 1 host wait\(s\); 0 allocations", tables).groups()
    assert int(calls) <= 91 and float(megabytes) <= 83.6 and "column_sums" not in tables, tables


def ptx_images(folder):
    """The text of all PTX in the binary. tests/gpusim/ptx/fatbin.cpp names the fields."""
    section = folder / "fatbin"
    subprocess.run(["objcopy", "-O", "binary", "--only-section=.nv_fatbin", TRAINER, section], check=True)
    data, at = section.read_bytes(), 0
    while data[at:].strip(b"\0"):
        magic, header_bytes, entry_bytes = struct.unpack_from("<I2xHQ", data, at)
        assert magic == 0xBA55ED50
        at += header_bytes
        end, images = at + entry_bytes, []
        while at < end:
            kind, header_bytes, payload_bytes, compressed_bytes, flags = struct.unpack_from("<H2xIQI20xQ", data, at)
            payload = data[at + header_bytes :][:payload_bytes]
            if kind == 1:
                if flags & 0x8000:
                    payload = subprocess.check_output(["zstd", "-dc"], input=payload[:compressed_bytes])
                images.append(payload.rstrip(b"\0").decode())
            at += header_bytes + payload_bytes
        assert images, "machine code without PTX would go unread"
        yield from images


def test_no_kernel_has_a_floating_point_atomic(tmp_path):
    """Nor a compare-and-swap, from which one could be made. This also covers kernels that no test launches."""
    atomics, targets = Counter(), set()
    for image in ptx_images(tmp_path):
        targets.add(re.search(r"^\.target (\w+)", image, re.MULTILINE)[1])
        atomics.update(re.findall(r"\b(?:atom|red|sured|multimem|cp\.reduce)(?:\.[\w:]+)+", image))
    assert "sm_90a" in targets and len(targets) > 1
    assert atomics, "the exact sums use integer atomics, so the search must find some"
    assert not [name for name in atomics if re.search(r"\.(b?f\d+(x2)?|cas)\b", name)]


def test_no_kernel_spills_on_sm_120(tmp_path):
    """The build checks the architectures that it has machine code for. A newer GPU's driver compiles the newest PTX."""
    ptxas = shutil.which(os.environ.get("PTXAS", "ptxas"))
    if not ptxas or "sm_120" not in subprocess.check_output([ptxas, "--help"], text=True):
        pytest.skip("there is no ptxas of CUDA 12.8 or newer")
    by_target = {}
    for image in ptx_images(tmp_path):
        # Code for a target such as sm_90a runs on that one alone.
        if target := re.search(r"^\.target sm_(\d+)\b", image, re.MULTILINE):
            by_target.setdefault(int(target[1]), []).append(image)
    source, warnings = tmp_path / "kernels.ptx", ""
    for image in by_target[max(target for target in by_target if target <= 120)]:
        source.write_text(image)
        command = [ptxas, "-arch=sm_120", "--warn-on-spills", "--warn-on-local-memory-usage", source]
        warnings += subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert not warnings


@pytest.mark.parametrize(
    "shape, ranks",
    [
        ({"type": "gpt2", "width": 64, "heads": 1}, 1),
        ({"type": "llama", "width": 256, "heads": 2, "kv_heads": 1, "ffn_width": 64}, 2),
    ],
    ids=["gpt2 with heads of 64", "llama with heads of 128"],
)
def test_hopper_trains_as_the_cpu_does_with_wgmma_in_all_of_attention(lab, shape, ranks):
    """SGD's momentum is a sum of the gradients. Rows are longer than a tile of attention, and end within the next."""
    load_file = pytest.importorskip(
        "safetensors.numpy", reason="is not installed; see scripts/test --with-pytorch"
    ).load_file
    config = lab.config(
        lab.stream(4, 150),
        duration=2,
        model=shape | {"layers": 1},
        data={"seq_len": 150},
        batch={"global": 2, "micro": 1},
        polyak=None,
    ) | {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5}, "schedule": {"type": "constant", "warmup": 0}}
    cpu = lab.run(config | {"device": "cpu"})
    hopper, reports = counted(lab, config | {"precision": "bf16"}, ranks, GPUSIM_COMPUTE_CAPABILITY="9.0")

    assert_close(hopper.records("step"), cpu.records("step"), tolerance=1e-3)
    momenta = (load_file(run.output / "latest/optimizer/momentum_buffer.safetensors") for run in (hopper, cpu))
    assert_gradients(*momenta, BF16_GRADIENT_ERROR)
    for report in reports:
        kernels = report["kernels"]["by_name"]
        with_wgmma = [work["calls"] for work in kernels.values() if work["warpgroup_products"] > 0]
        # The forward pass, the queries' gradient and the keys', each for every micro-batch of this rank.
        assert with_wgmma == 3 * [4 // ranks], list(kernels)


@pytest.mark.parametrize(
    "shape, ranks",
    [
        ({"type": "gpt2", "width": 64, "heads": 1}, 1),
        ({"type": "llama", "width": 256, "heads": 2, "ffn_width": 80}, 2),
    ],
    ids=["gpt2", "llama split in two"],
)
def test_hoppers_experiments_train_as_its_default_kernels_do_and_recomputing_changes_no_bit(lab, shape, ranks):
    """A row is longer than a tile of the product and than a step of attention, and ends within the next."""
    load_file = pytest.importorskip(
        "safetensors.numpy", reason="is not installed; see scripts/test --with-pytorch"
    ).load_file
    config = lab.config(
        lab.stream(4, 150),
        duration=2,
        precision="bf16",
        model=shape | {"layers": 2},
        data={"seq_len": 150},
        batch={"global": 1, "micro": 1},
        parallel={"tensor": ranks},
        polyak=None,
    ) | {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5}, "schedule": {"type": "constant", "warmup": 0}}

    def run(names, recompute="none"):
        changed = merged(config, {"model": {"recompute": recompute}})
        launch, reports = counted(lab, changed, ranks, GPUSIM_COMPUTE_CAPABILITY="9.0", TRAINER_EXPERIMENTS=names)
        calls = Counter()
        for name, work in reports[0]["kernels"]["by_name"].items():
            calls[re.search(r"(\w+)_kernel", name)[1]] += work["calls"]
        return launch, [
            calls[name] for name in ("gemm", "wide_attention", "activate", "activate_backward", "attention")
        ]

    both = "fused_activation,wide_attention"
    (plain, plain_calls), (tried, tried_calls) = run(""), run(both)
    assert (plain_calls, tried_calls) == ([0, 0, 4, 4, 4], [8, 4, 0, 0, 0])
    assert_close(tried.records("step"), plain.records("step"), tolerance=1e-3)
    momenta = (load_file(each.output / "latest/optimizer/momentum_buffer.safetensors") for each in (tried, plain))
    assert_gradients(*momenta, BF16_GRADIENT_ERROR)

    # The first block's activations are made again, by the kernel that only activates.
    recomputed, calls = run(both, "activations")
    assert calls[2] > 0
    assert untimed(recomputed.records("step")) == untimed(tried.records("step"))
    weights = [(each.output / "latest/model.safetensors").read_bytes() for each in (recomputed, tried)]
    assert weights[0] == weights[1]
