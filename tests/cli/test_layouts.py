"""A run is defined by its config, not by how it was launched."""

import importlib.util
import json
import shutil

import pytest
from runs import assert_close, cpu_only, merged, untimed


@pytest.mark.parametrize(
    "ranks, micro, shard", [(1, 1, "none"), (2, "auto", "none"), (3, 2, "optimizer"), (4, 7, "optimizer")]
)
def test_records_do_not_follow_the_layout(lab, ranks, micro, shard):
    config = lab.config(
        lab.rows(17), model={"dropout": 0.1}, data={"eval": lab.rows(9)}, batch={"global": 7, "mini": 4}
    )
    alone = lab.run(merged(config, {"batch": {"micro": 7}}))
    shared = lab.run(merged(config, {"batch": {"micro": micro}, "parallel": {"shard": shard}}), ranks=ranks)
    for event in "step", "eval":
        assert_close(shared.records(event), alone.records(event))
    assert [record["samples"] for record in shared.records("step")] == [7, 14, 17, 24, 31]


@pytest.mark.parametrize("family, dropout", [("gpt2", 0.1), ("qwen3", 0)])
def test_recomputing_saves_memory_and_changes_no_bit(lab, family, dropout):
    base = lab.config(
        lab.rows(9), duration=2, precision="auto", model={"type": family, "layers": 3, "dropout": dropout}
    )
    configs = [merged(base, {"model": {"recompute": level}}) for level in ("none", "activations", "blocks")]
    kept, *others = (lab.run(config).saved() for config in configs)
    assert all(other["model.safetensors"] == kept["model.safetensors"] for other in others)
    most, fewer, fewest = (lab.run(c, command="plan").records("plan")[0]["memory"]["activations"] for c in configs)
    assert most > fewer > fewest


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun", "script"])
def test_launchers_give_the_same_bits(lab, launcher):
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    if launcher == "torchrun" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed; see scripts/test --with-pytorch")
    config = lab.config(duration=3)
    run = lab.run(config, ranks=2, launcher=launcher)
    assert [record["world_size"] for record in run.records("start")] == [2]
    assert untimed(run.records("step")) == untimed(lab.run(config, ranks=2).records("step"))


@cpu_only
def test_gloo_and_shared_memory_give_the_same_bits(lab):
    config = lab.config()
    assert lab.run(config, ranks=3).saved() == lab.run(config, ranks=3, env={"TRAINER_SHARED_MEMORY": "0"}).saved()


def test_evaluating_changes_no_training_and_counts_each_sample_once(lab):
    config = lab.config(model={"dropout": 0.2})
    sets = [lab.stream(3), {"path": lab.stream(9), "name": "long"}, lab.stream(2)]
    run = lab.run(merged(config, {"data": {"eval": sets}, "eval": {"every": 2, "samples": 7}}), ranks=3)
    assert untimed(run.records("step")) == untimed(lab.run(config, ranks=3).records("step"))
    seen = [(record["step"], record.get("name"), record["samples"]) for record in run.records("eval")]
    assert seen == [(step, name, samples) for step in (2, 4, 5) for name, samples in ((None, 5), ("long", 7))]


@cpu_only
def test_identical_samples_get_different_dropout_masks(lab):
    (path := lab.path("same.jsonl")).write_text((json.dumps({"input_ids": list(range(20))}) + "\n") * 2)
    one, two = (
        lab.run(
            lab.config(str(path), duration=2, model={"dropout": 0.5}, batch={"global": size}, optimizer={"lr": 0})
        ).records("step")
        for size in (1, 2)
    )
    assert one[0]["loss"] != pytest.approx(two[0]["loss"], rel=1e-5)
    assert two[0]["loss"] != pytest.approx(two[1]["loss"], rel=1e-5)


@cpu_only
def test_ranks_that_differ_find_out_at_start(lab):
    config = lab.config()
    for change, key in ({"seed": 1}, "seed"), ({"data": {"train": lab.stream(23)}}, "data.train"):
        assert f"rank 2 and rank 0 differ in {key};" in lab.refusal(
            [config, config, merged(config, change)], launcher="script"
        )
    assert "rank 1: data.train: absent.npy" in lab.refusal(
        [config, merged(config, {"data": {"train": "absent.npy"}})], launcher="script"
    )
    moved = shutil.copy(config["data"]["train"], lab.path("moved.npy"))
    lab.run([config, merged(config, {"data": {"train": str(moved)}})], launcher="script")


@cpu_only
def test_spans_nest_on_every_rank(lab):
    run = lab.run(lab.config(duration=2, batch={"global": 8, "mini": 4, "micro": 1}, log={"trace": True}), ranks=2)
    spans = [span for span in json.loads((run.output / "trace.json").read_text())["traceEvents"] if span["pid"] == 1]

    def children(parent, name):
        return [
            span
            for span in spans
            if span["name"] == name and 0 <= span["ts"] - parent["ts"] <= parent["dur"] - span["dur"]
        ]

    steps = [span for span in spans if span["name"] == "global_step"]
    minis = [mini for step in steps for mini in children(step, "mini_batch")]
    micros = [micro for mini in minis for micro in children(mini, "micro_batch")]
    assert (len(steps), len(minis), len(micros)) == (2, 4, 8)
    assert all(len(children(micro, "forward")) == len(children(micro, "backward")) == 1 for micro in micros)
