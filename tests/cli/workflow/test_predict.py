"""`trainer predict` and `data.standardize`, against NumPy."""

import csv
import io
import json
import subprocess

import numpy as np
import pytest
from runs import DEVICE, PATIENCE_S, TRAINER, cpu_only, merged

load_file = pytest.importorskip("safetensors.numpy").load_file
NAMES = ["ash", "elm", "oak"]


def write(lab, rows, header=None):
    with (path := lab.path("table.csv")).open("w", newline="") as file:
        csv.writer(file).writerows([header] * bool(header) + [list(row) for row in rows])
    return str(path)


def call(*words, status=0):
    done = subprocess.run([TRAINER, *map(str, words)], capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == status, done.stderr
    return (done.stderr if status else done.stdout).decode()


def predict(model, data, *options):
    text = call("predict", model, "--data", data, "--device", DEVICE, *options)
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    return header, rows


def numbers(rows, first=0):
    return np.array([row[first:] for row in rows], dtype=float)


def outputs_of(folder, x):
    weights = load_file(folder / "model.safetensors")
    hidden = np.maximum(0, x @ weights["layers.0.weight"].T + weights["layers.0.bias"])
    return hidden @ weights["layers.1.weight"].T + weights["layers.1.bias"]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def config_for(train, widths, **changes):
    model = {"type": "mlp", "widths": widths}
    base = {"duration": 3, "device": DEVICE, "model": model, "data": {"train": train}, "batch": {"global": 30}}
    return merged(base, changes)


def test_standardized_columns_through_resuming_export_and_evaluation(lab):
    labels = np.arange(300) % 3
    x = (3 * np.eye(3)[labels] + 0.3 * lab.random.normal(size=(300, 3))) * [1, 1e-3, 50] + [1e4, 0, -7]
    x = np.c_[x, np.full(300, 5)].astype(np.float32).astype(float)
    header, rows = ["a", "kind", "b", "c", "d"], [[row[0], NAMES[label], *row[1:]] for row, label in zip(x, labels)]
    data = {"standardize": True, "label_column": "kind", "eval": 0.2, "eval_split": "end"}
    config = config_for(write(lab, rows, header), [4, 9, 3], duration=10, data=data, optimizer={"lr": 0.1})
    output = lab.run(config, "--stop-after", 9).output
    assert "data.standardize was true" in lab.refusal(merged(config, {"data": {"standardize": False}}), output=output)
    fewer = merged(config, {"data": {"train": write(lab, rows[:150], header)}})
    run = lab.run(fewer, "--allow-change", "data.train", output=output, ranks=lab.at_most(2))
    assert run.records("eval")[-1]["accuracy"] == 1

    # Those of the rows that the run began with, without the ones that were held out.
    mean, deviation = x[:240].mean(0), np.r_[x[:240, :3].std(0), 1]
    call("export", output, "--out", exported := lab.path("export"))
    kept = json.loads((exported / "config.json").read_text())["data"]
    assert (kept["mean"], kept["deviation"]) == (pytest.approx(mean, rel=1e-9), pytest.approx(deviation, rel=1e-9))
    answers = predict(exported, write(lab, x[:, ::-1], ["d", "c", "b", "a"]))
    assert answers[0] == ["prediction", *NAMES] and [row[0] for row in answers[1]] == [NAMES[each] for each in labels]
    assert numbers(answers[1], 1) == pytest.approx(softmax(outputs_of(exported, (x - mean) / deviation)), abs=1e-5)

    np.save(array := lab.path("x.npy"), x)
    unknown = [[row[0], "?", *row[2:]] for row in rows]
    for table in write(lab, unknown, header), write(lab, unknown), write(lab, x), array:
        assert predict(output, table) == answers
    scoring = {"device": DEVICE, "model": {"from": str(exported)}, "data": {"eval": config["data"]["train"]}}
    assert lab.run(scoring | {"batch": {"global": 64}}, command="eval").records("eval")[0]["accuracy"] == 1


@cpu_only
def test_each_kind_of_output(lab):
    x = lab.random.normal(size=(30, 2)).astype(np.float32).astype(float)
    inputs = write(lab, x, ["u", "v"])

    def trained(labels, names, outputs, objective, **data):
        table = write(lab, [[*row, *label] for row, label in zip(x, labels)], ["u", "v", *names])
        config = config_for(table, [2, 5, outputs], objective={"type": objective}, data=data)
        folder = lab.run(config).output / "latest"
        return folder, *predict(folder, inputs)

    folder, header, rows = trained(x[:, :1], ["y"], 1, "mse")
    assert header == ["prediction"] and numbers(rows) == pytest.approx(outputs_of(folder, x), abs=1e-5)

    folder, header, rows = trained([["yes" if u > 0 else "no"] for u, _ in x], ["y"], 1, "sigmoid_cross_entropy")
    yes = 1 / (1 + np.exp(-outputs_of(folder, x)))
    assert header == ["prediction", "no", "yes"] and numbers(rows, 1) == pytest.approx(np.c_[1 - yes, yes], abs=1e-5)
    assert [row[0] == "yes" for row in rows] == list(yes[:, 0] > 0.5)

    folder, header, rows = trained((x > 0) * 1, ["p", "q"], 2, "sigmoid_cross_entropy", label_column=["p", "q"])
    chosen = [[name for name, value in zip("pq", row) if value > 0] for row in outputs_of(folder, x)]
    assert header == ["prediction", "p", "q"] and [row[0].split() for row in rows] == chosen

    folder, header, rows = trained([[]] * 30, [], 2, "mse", autoencode=True, standardize=True)
    restored = outputs_of(folder, (x - x.mean(0)) / x.std(0)) * x.std(0) + x.mean(0)
    assert header == ["prediction_u", "prediction_v"] and numbers(rows) == pytest.approx(restored, abs=1e-5)


@cpu_only
def test_names_stay_text_in_a_spreadsheet(lab):
    safe = {"=1+1": "'=1+1", "@SUM(1)": "'@SUM(1)", "-2+3": "'-2+3", "a;=1": "a;'=1", "b\n+c": "b\n'+c", "-1": "-1"}
    safe |= {'say "x", y': 'say "x", y', "prediction": "prediction"}
    table = write(lab, [[*row, name] for row, name in zip(np.eye(8), safe)] * 2, [*"stuvwxyz", "label"])
    config = config_for(table, [8, 8], duration=40, optimizer={"lr": 0.2}, data={"classes": list(safe)})
    header, rows = predict(lab.run(config).output, table)
    assert header == ["prediction", *list(safe.values())[:-1], "prediction.1"]
    assert [row[0] for row in rows] == list(safe.values()) * 2


@cpu_only
def test_refusals(lab):
    rows = [[index, index % 5, index % 2] for index in range(30)]
    config = config_for(write(lab, rows, ["width", "height", "label"]), [2, 2])
    model = lab.run(config).output

    def refusal(rows, header, *options):
        return call("predict", model, "--data", write(lab, rows, header), *options, status=2)

    assert 'no column "height"; did you mean "heigth"' in refusal([[1, 2]], ["width", "heigth"])
    assert 'line 3, column 2 ("height"): the cell is empty' in refusal([[1, 2], [3, ""]], ["width", "height"])
    assert "an example has 5 inputs, and the model takes 2" in refusal([[9, 8, 7, 6, 5]], None)
    assert "data.encodin: unknown key" in refusal(rows, None, "--set", "data.encodin=latin1")
    assert "trainer predict gives" in call("sample", model, "--prompt", "x", status=2)
    assert "is no MLP" in call("predict", lab.run(lab.config(duration=1)).output, "--data", "x", status=2)
    tuning = merged(config, {"data": {"standardize": True}}) | {"model": {"from": str(model / "latest")}}
    assert "were not standardized" in lab.refusal(tuning)
