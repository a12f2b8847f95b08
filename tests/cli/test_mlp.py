"""MLPs against PyTorch."""

import numpy as np
import pytest
from runs import assert_close, cpu_only, merged

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see scripts/test --with-pytorch")
oracle = pytest.importorskip("oracle")
load_file = pytest.importorskip("safetensors.torch").load_file
functional = torch.nn.functional

ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "linear": lambda x: x,
}
LABELS = {
    "cross_entropy": lambda x: x[:, :3].argmax(1),
    "sigmoid_cross_entropy": lambda x: 1 / (1 + np.exp(x[:, :3])),
    "mse": lambda x: x[:, :3] * x[:, 1:4],
}


def measure(weights, x, y, objective, smoothing=0.0, z_loss=0.0):
    for layer, activation in enumerate([*ACTIVATIONS.values(), ACTIVATIONS["linear"]]):
        x = activation(functional.linear(x, weights[f"layers.{layer}.weight"], weights[f"layers.{layer}.bias"]))
    if objective == "cross_entropy":
        loss = functional.cross_entropy(x, y, label_smoothing=smoothing) + z_loss * x.logsumexp(1).square().mean()
        return {"loss": loss, "accuracy": (x.argmax(1) == y).double().mean()}
    if objective == "mse":
        return dict.fromkeys(("loss", "mse"), functional.mse_loss(x, y, reduction="sum") / len(x))
    loss = functional.binary_cross_entropy_with_logits(x, y, reduction="sum") / len(x)
    return {"loss": loss, "mse": functional.mse_loss(x.sigmoid(), y, reduction="sum") / len(x)}


def numbers(figures, suffix=""):
    return {name + suffix: value.item() for name, value in figures.items()}


@pytest.mark.parametrize("objective", LABELS)
def test_training_and_evaluation(lab, objective):
    entry = lab.examples(40, 5, LABELS[objective])
    x, y = (torch.tensor(np.load(entry[key])) for key in ("path", "labels"))
    model = {"widths": [5, 40, 9, 13, 16, 2, 3], "activations": list(ACTIVATIONS)}
    config = lab.mlp_config(
        model=model, objective={"type": objective}, data={"train": entry, "eval": entry}, schedule={"warmup": 0}
    )
    start = lab.run(config).output / "latest"
    terms = {"smoothing": 0.1, "z_loss": 0.01} if objective == "cross_entropy" else {}
    algorithms = [{"type": "label_smoothing"}, {"type": "z_loss", "weight": 0.01}] if terms else []
    config |= {"model": {"from": str(start)}, "schedule": {}, "algorithms": algorithms}
    run = lab.run(config, ranks=lab.at_most(3))

    weights = {name: torch.nn.Parameter(tensor) for name, tensor in load_file(start / "model.safetensors").items()}
    optimizer = oracle.make_optimizer(torch.nn.ParameterList(weights.values()), config["optimizer"])
    steps = []
    for step in range(config["duration"]):
        optimizer.zero_grad()
        figures = measure(weights, x.split(20)[step % 2], y.split(20)[step % 2], objective, **terms)
        figures["loss"].backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        steps.append(numbers(figures | {"grad_norm": norm}) | {"samples": 20 * (step + 1)})
    assert_close(run.records("step"), steps)

    average = load_file(run.output / "latest" / "polyak" / "model.safetensors")
    expected = numbers(measure(weights, x, y, objective)) | numbers(measure(average, x, y, objective), "_polyak")
    assert_close(run.records("eval"), [expected])


@cpu_only
def test_a_spreadsheet_is_learnt(lab):
    x = lab.random.normal(size=(200, 2))
    rows = [f'{a:.3f};{b:.3f};"{"same" if a * b > 0 else "other"}"'.replace(".", ",") for a, b in x]
    (path := lab.path("signs.csv")).write_text("\r\n".join(["a;b;label", *rows]), encoding="utf-8-sig", newline="")
    config = lab.mlp_config(duration="30ep", optimizer={"lr": 0.03}, data={"train": str(path), "eval": 0.25})
    run = lab.run(config | {"model": {"type": "mlp", "widths": [2, 16, 2]}}, table=True)
    assert "samples/s" in run.stdout and run.history("eval")[0]["accuracy"] > 0.9


@cpu_only
@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"model": {"widths": [5]}}, "model.widths"),
        ({"model": {"widths": [5, 2.5, 8, 3]}}, "model.widths"),
        ({"model": {"widths": [6, 8, 8, 3]}}, "x.npy"),
        ({"model": {"activations": ["tanh"]}}, "model.activations"),
        ({"model": {"activations": "swish"}}, "model.activations"),
        ({"model": {"widths": [5, 8, 8, 1]}}, "objective.type"),
        ({"objective": {"type": "grpo"}}, "objective.type"),
        ({"precision": "bf16"}, "precision"),
        ({"parallel": {"tensor": 2}}, "parallel.tensor"),
        ({"algorithms": [{"type": "seq_length_warmup"}]}, "seq_length_warmup"),
    ],
)
def test_refusals(lab, changes, complaint):
    assert complaint in lab.refusal(merged(lab.mlp_config(), changes))
