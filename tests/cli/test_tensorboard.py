"""`log.tensorboard`, read back by TensorBoard's own reader, which checks every record's checksums."""

import numpy as np
import pytest

event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
tensor_util = pytest.importorskip("tensorboard.util.tensor_util")


def viewer_of(launch):
    return event_accumulator.EventAccumulator(str(launch.output / "tensorboard"), size_guidance={"tensors": 0})


def shown(viewer):
    viewer.Reload()
    return {
        tag: [(event.step, tensor_util.make_ndarray(event.tensor_proto).item()) for event in viewer.Tensors(tag)]
        for tag in viewer.Tags()["tensors"]
    }


def logged(records, key):
    return [(record["step"], float(np.float32(record[key]))) for record in records if record.get(key) is not None]


def config_of(lab, **changes):
    return lab.config(log={"tensorboard": True}, **changes)


def test_it_is_off_by_default(lab):
    assert not (lab.run(lab.config()).output / "tensorboard").exists()


def test_scalars_equal_the_records(lab):
    sets = [{"path": lab.stream(4), "name": name} for name in ("wiki", "códe")]
    launch = lab.run(config_of(lab, data={"eval": sets}, eval={"every": 2}))
    scalars, steps = shown(viewer_of(launch)), launch.history("step")

    for tag in ("train/loss", "train/loss_polyak", "train/lr", "train/grad_norm", "time/step_s", "progress/tokens"):
        assert scalars[tag] == logged(steps, tag.split("/")[1])
    for name in ("wiki", "códe"):
        records = [record for record in launch.history("eval") if record["name"] == name]
        assert scalars[f"eval/{name}/loss"] == logged(records, "loss")
    for group, key in ("time", "mean"), ("time_slowest_rank", "max"):
        forward = [record["spans"]["forward"] | {"step": record["step"]} for record in steps]
        assert scalars[f"{group}/forward"] == logged(forward, key)


def test_a_null_is_left_out(lab):
    rows = lab.rows(4, without_targets=(1,))
    launch = lab.run(config_of(lab, train=rows, duration=4, data={"shuffle": False}, batch={"global": 1, "micro": 1}))
    assert [step for step, _ in shown(viewer_of(launch))["train/loss"]] == [1, 3, 4]


def test_each_step_stands_once_after_a_kill(lab):
    config = config_of(lab, duration=10**6, data={"eval": 0.2}, eval={"every": 2})
    output = lab.run(config, "--stop-after", 3).output
    killed = lab.start(config, output=output).reaches(9)
    killed.kill()
    watching = viewer_of(killed)
    assert len(shown(watching)["train/loss"]) >= 8

    launch = lab.run(config, "--stop-after", 6, output=output)
    assert [path.stat().st_size > 0 for path in sorted((output / "tensorboard").iterdir())] == [False, False, True]
    for scalars in shown(watching), shown(viewer_of(launch)):
        assert [step for step, _ in scalars["train/loss"]] == [1, 2, 3, 4, 5, 6]
        assert scalars["time/step_s"] == logged(launch.history("step"), "step_s")
        assert scalars["eval/loss"] == logged(launch.history("eval"), "loss")


def test_turned_on_later_it_has_the_whole_run_and_leaves_other_files(lab):
    config = lab.config()
    output = lab.run(config, "--stop-after", 3).output
    foreign = output / "tensorboard" / "events.out.tfevents.0000000000.elsewhere"
    foreign.parent.mkdir()
    foreign.write_bytes(b"\0")
    launch = lab.run(config, "--set", "log.tensorboard=true", output=output)
    assert [step for step, _ in shown(viewer_of(launch))["train/loss"]] == [1, 2, 3, 4, 5]
    assert foreign.read_bytes() == b"\0"
