"""What a run saves unasked, what pruning spares, and what becomes of a folder that people move about."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from runs import cpu_only, merged, untimed


def steps_in(output):
    return sorted(int(path.name.removeprefix("step-")) for path in output.glob("step-*"))


def preloading(lab, source):
    library = lab.path("stub.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}


def overflowing(lab, **changes):
    """Of a regression whose third step is not finite."""
    entry = lab.examples(100, 5, lambda x: x[:, :3].copy())
    answers = np.load(entry["labels"])
    answers[55] = 1e30
    np.save(entry["labels"], answers)
    return merged(lab.mlp_config(objective={"type": "mse"}, data={"train": entry}, exact=True), changes)


def test_saves_by_the_clock_change_nothing(lab):
    config = lab.mlp_config(duration=12, checkpoint={"minutes": None})
    never, often = lab.run(config), lab.run(merged(config, {"checkpoint": {"minutes": 1e-9}}))
    assert [record["step"] for record in never.records("checkpoint")] == [12]
    assert often.records("checkpoint")[0]["step"] == 1 and often.saved() == never.saved()


def test_the_last_step_is_saved_before_its_evaluation(lab):
    config = lab.config(duration=1, data={"eval": lab.stream(200_000)})
    run = lab.start(config)
    run.wait_until((run.output / "latest").exists).kill()
    assert not run.history("eval")
    again = lab.run(merged(config, {"eval": {"samples": 3}}), output=run.output)
    assert not again.records("step") and again.records("eval")[0]["step"] == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_step_before_one_that_is_not_finite_is_kept(lab, ranks):
    config = overflowing(lab)
    run = lab.start(config, ranks=ranks).exits(1)
    assert run.saved() == lab.run(config, "--stop-after", 2).saved()


def test_a_failure_is_tried_once_more_and_then_refused(lab):
    config = overflowing(lab, batch={"mini": 10})
    output = lab.start(config).exits(1).output
    assert not steps_in(output), "the step's first update had changed the weights"
    assert lab.start(config, output=output).exits(1).saved() == lab.run(config, "--stop-after", 2).saved()
    assert "failed twice" in lab.refusal(config, output=output)
    lab.run(merged(config, {"optimizer": {"non_finite": "skip"}}), "--allow-change", "optimizer", output=output)
    assert not (output / "failure.json").exists()


@cpu_only
def test_a_last_evaluation_that_is_not_finite_fails_each_launch(lab):
    config = lab.mlp_config(duration=1, objective={"type": "mse"})
    config["data"] |= {
        "train": lab.examples(20, 5, lambda x: x[:, :3].copy()),
        "eval": lab.examples(3, 5, lambda x: x[:, :3] * 1e30),
    }
    output = lab.start(config).exits(1).output
    assert "not finite" in lab.start(config, output=output).exits(1).stderr


@cpu_only
@pytest.mark.parametrize(
    "first, second, left",
    [(3, None, [6, 7, 8]), ("all", None, list(range(1, 9))), (3, 1, [2, 3, 4, 8]), (1, 2, [7, 8])],
)
def test_pruning_takes_only_what_its_own_setting_wrote(lab, first, second, left):
    config = lab.mlp_config(duration=8, checkpoint={"every": 1, "keep": first})
    output = lab.run(config, "--stop-after", 4).output
    assert steps_in(lab.run(merged(config, {"checkpoint": {"keep": second}}), output=output).output) == left


@cpu_only
def test_a_finished_model_and_a_users_file_are_spared(lab):
    config = lab.mlp_config(duration=4, checkpoint={"every": 1, "keep": 1})
    output = lab.run(config, "--stop-after", 1).output
    (output / "step-1" / "polyak" / "notes.txt").write_text("mine")
    lab.run(config, output=output)
    longer = lab.run(config | {"duration": 9}, "--allow-change", "duration", output=output)
    assert steps_in(output) == [1, 4, 9] and "learning rate jumps" in longer.stderr


@pytest.mark.parametrize(
    "changes",
    [{"checkpoint": {"best": True}}, {"algorithms": [{"type": "early_stopping", "patience": "4step"}]}],
)
def test_the_best_checkpoint_is_kept(lab, changes):
    # The evaluation's classes are the opposite of those that are learnt.
    data = {"eval": lab.examples(30, 5, lambda x: x[:, :3].argmin(1))}
    config = lab.mlp_config(duration=9, data=data, optimizer={"lr": 0.05}, eval={"every": 2}, checkpoint={"keep": 1})
    run = lab.assert_exact(merged(config, changes), stop_after=3)
    best = min(run.history("eval"), key=lambda record: record["loss"])["step"]
    assert (run.output / "best").resolve().name == f"step-{best}"
    assert steps_in(run.output) == [best, run.records("end")[0]["step"]]


@cpu_only
def test_plan_gives_the_disk(lab):
    config = lab.config(checkpoint={"every": 1})
    disk = lab.run(config, command="plan").records("plan")[0]["disk"]
    assert disk["checkpoint"] == pytest.approx(sum(map(len, lab.run(config).saved().values())), rel=0.02)
    assert disk["total"] == 3 * disk["checkpoint"]


@cpu_only
def test_a_run_that_cannot_save_is_refused(lab):
    config = lab.config(duration=2 * 10**9, checkpoint={"every": 1, "keep": "all"})
    assert "lower checkpoint.keep" in lab.refusal(config)


@cpu_only
@pytest.mark.parametrize("tensor", [1, 2])
def test_a_last_save_tries_again(lab, tensor):
    config = lab.config(duration=10**6, parallel={"tensor": tensor}, log={"every": 5})
    run = lab.start(config, ranks=2, env={"TRAINER_TIMEOUT": "20"}).reaches(1)
    # A file is in the way of each folder that the save could take.
    for process in run.processes:
        os.killpg(process.pid, signal.SIGSTOP)
    step = run.records("step")[-1]["step"]
    obstacles = [run.output / f".partial-{step + later}" for later in range(40)]
    for path in obstacles:
        path.touch()
    (run.output / "STOP").touch()
    os.killpg(run.processes[0].pid, signal.SIGCONT)
    assert "Trying again" in run.exits().stderr
    assert steps_in(run.output) == [run.records("end")[0]["step"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_whose_folder_is_removed_saves_beside_it(lab, ranks):
    config = lab.mlp_config(duration=10**7)
    old = lab.start(config, ranks=ranks).reaches(2)
    os.killpg(old.processes[0].pid, signal.SIGSTOP)
    shutil.rmtree(old.output)
    new = lab.run(lab.mlp_config(seed=1), output=old.output)
    saved = new.saved()
    os.killpg(old.processes[0].pid, signal.SIGCONT)
    assert "was removed or moved" in old.exits(1).stderr
    assert new.saved() == saved and steps_in(new.output) == [5]
    rescued = old.output.with_name(old.output.name + ".rescued-1")
    (step,) = steps_in(rescued)
    assert (rescued / "metrics.jsonl").read_text().count('"event":"step"') == step
    shutil.rmtree(old.output)
    assert rescued.name in lab.run(config, "--stop-after", 1, output=old.output).stderr
    assert lab.run(config, "--stop-after", step + 1, output=rescued).records("start")[0]["step"] == step


@cpu_only
def test_the_records_of_an_archived_checkpoint_are_kept(lab):
    config = lab.mlp_config(checkpoint={"every": 3})
    first = lab.run(config)
    records = (first.output / "metrics.jsonl").read_text()
    shutil.move(first.output / "step-5", lab.path("archive"))
    assert "step 5 is gone" in lab.run(config, output=first.output).stderr
    assert (first.output / "metrics-earlier-1.jsonl").read_text() == records


@cpu_only
@pytest.mark.parametrize("kind", ["config", "mlp_config"])
def test_a_run_resumes_without_its_base_model(lab, kind):
    config = getattr(lab, kind)()
    base = lab.run(config).output
    config["model"] = {"from": str(base / "latest")}
    whole, output = lab.run(config), lab.run(config, "--stop-after", 2).output
    shutil.rmtree(base)
    assert "model.from" in lab.refusal(config | {"model": {"from": str(base / "other")}}, output=output)
    resumed = lab.run(config, output=output)
    assert untimed(resumed.history("step")) == untimed(whole.history("step")) and resumed.saved() == whole.saved()
    lab.start(merged(config, {"data": {"eval": 0.2}}), command="eval", output=output).exits(2)


@cpu_only
def test_latest_is_a_file_on_a_disk_without_links(lab):
    env = preloading(lab, "#include <errno.h>\nint symlink(char* to, char* name) { errno = EPERM; return -1; }")
    config = lab.mlp_config(data={"eval": 0.2})
    run = lab.run(config, output=lab.run(config, "--stop-after", 2, env=env).output, env=env)
    assert (run.output / "latest").read_text() == "step-5\n"
    again = lab.run(config | {"model": {"from": str(run.output / "latest")}}, command="eval")
    assert again.records("eval")[0]["loss"] == run.records("eval")[0]["loss"]


@cpu_only
def test_eval_holds_out_what_the_run_held_out(lab):
    config = lab.mlp_config(data={"eval": 0.3})
    for changes in {"seed": 7}, {"data": {"eval_split": "end"}}:
        run = lab.run(merged(config, changes))
        again = lab.run(config | {"model": {"from": str(run.output / "latest")}}, command="eval")
        assert again.records("eval")[0]["loss"] == run.records("eval")[0]["loss"]


@cpu_only
def test_a_tilde_is_the_home_folder(lab):
    config = lab.config()
    config["data"] |= {"train": "~/" + os.path.basename(config["data"]["train"]), "cache": "~/own-cache"}
    lab.run(config, output="~/runs/a", env={"HOME": str(lab.folder)})
    assert steps_in(lab.folder / "runs" / "a") == [5]


@cpu_only
def test_output_that_cannot_be_written(lab):
    config = lab.mlp_config(data={"eval": 0.2})

    def redirected(how):
        return {"prefix": ["sh", "-c", f'exec "$@" {how}', "sh"]}

    closed = lab.run(config, **redirected("<&- >&- 2>&-"))
    assert [json.loads(line)["event"] for line in (closed.output / "metrics.jsonl").open()].count("step") == 5
    assert not (closed.output / ".lock").read_bytes()
    full = lab.start(config, **redirected(">/dev/full")).exits(1)
    assert "standard output" in full.stderr and full.saved() == closed.saved()
    for command in "eval", "plan":
        for how in ">/dev/full", ">&-":
            lab.start(
                config | {"model": {"from": str(full.output / "latest")}}, command=command, **redirected(how)
            ).exits(1)


@cpu_only
def test_a_folder_that_is_removed_during_the_last_evaluation(lab):
    run = lab.start(lab.config(duration=1, data={"eval": lab.stream(200_000)}))
    shutil.rmtree(run.wait_until((run.output / "latest").exists).output)
    run.processes[0].terminate()
    assert "was removed or moved" in run.exits(1).stderr
    assert steps_in(run.output.with_name(run.output.name + ".rescued-1")) == [1]


@cpu_only
def test_a_history_that_cannot_be_written_saves_first(lab):
    run = lab.start(lab.mlp_config(duration=10**6), prefix=["sh", "-c", 'prlimit --fsize=30000 "$@" >&-', "sh"])
    assert "metrics.jsonl" in run.exits(1).stderr and steps_in(run.output)[0] > 10


@cpu_only
def test_weights_that_overflow_are_not_tried_for_ever(lab):
    config = lab.mlp_config(duration=1, optimizer={"lr": 1e38, "weight_decay": 100}) | {"schedule": {}}
    output = lab.start(config).exits(1).output
    lab.start(config, output=output).exits(1)
    assert "failed twice" in lab.refusal(config, output=output)


@cpu_only
def test_pruning_spares_an_old_best_an_edited_checkpoint_and_a_shortened_run(lab):
    data = {"eval": lab.examples(30, 5, lambda x: x[:, :3].argmin(1))}
    checkpoint = {"keep": 1, "best": True}
    config = lab.mlp_config(duration=20, data=data, optimizer={"lr": 0.05}, eval={"every": 2}, checkpoint=checkpoint)
    output = lab.run(config, "--stop-after", 7).output
    best = int((output / "best").resolve().name.removeprefix("step-"))
    lab.run(config | {"duration": 7}, "--allow-change", "duration", output=output)
    config = merged(config, {"eval": {"samples": 29}, "checkpoint": {"every": 1, "keep": 2}})
    lab.run(config, "--stop-after", 12, "--allow-change", "duration", output=output)
    (output / "step-11" / "config.json").write_text("{}")
    assert best < 7 and {best, 7, 11} < set(steps_in(lab.run(config, output=output).output))


@cpu_only
def test_a_run_may_be_copied_without_its_links_again_and_again(lab):
    config = lab.mlp_config()
    output = lab.run(config).output
    for _ in range(2):
        output = lab.run(config, output=shutil.copytree(output, lab.path("copy"))).output
    assert (output / "latest").resolve().name == "step-5"
