"""Distillation against PyTorch, on any layout, and what makes a teacher the run's own."""

import shutil
from pathlib import Path

import pytest
from mock_hub import MockHub
from runs import SEQ_LEN, VOCAB, assert_close, cpu_only, gpu_only, merged, untimed

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see scripts/test --with-pytorch")
tokenizers = pytest.importorskip("tokenizers")
oracle = pytest.importorskip("oracle")

CAPPED = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}


def make_model(lab, family, vocab=VOCAB, tokens=None, **settings):
    """Its tokenizer has VOCAB tokens, and any further rows are padding."""
    folder = oracle.make_model(lab.path(family), family, {"vocab_size": vocab} | settings)
    names = {f"t{index}": index for index in range(VOCAB)} if tokens is None else tokens
    if names:
        tokenizers.Tokenizer(tokenizers.models.BPE(names, [])).save(f"{folder}/tokenizer.json")
    return folder


def config_for(lab, student, teacher, /, **changes):
    config = oracle.config_from(lab, student, lab.rows(13), duration=3)
    return merged(config | {"objective": {"type": "distillation", "teacher": teacher}}, changes)


def distilling(monkeypatch, teacher, temperature=1.0, ce_weight=0.0):
    """Makes this the loss that the oracle trains with."""
    cross_entropy, teacher = oracle.summed_loss, oracle.load_model(teacher).requires_grad_(False)

    def summed_loss(model, rows):
        total, targets = cross_entropy(model, rows)
        divergence = 0
        for ids, labels in (row for row in rows if len(row[0]) > 1):
            kept = torch.tensor(labels[1:]) >= 0
            ours, its = (m(torch.tensor([ids[:-1]])).logits[0, kept].double() / temperature for m in (model, teacher))
            shared = min(ours.shape[1], its.shape[1])
            log_q, log_p = ours.log_softmax(1)[:, :shared], its[:, :shared].log_softmax(1)
            divergence += torch.nn.functional.kl_div(log_q, log_p, reduction="sum", log_target=True)
        return (1 - ce_weight) * temperature**2 * divergence + ce_weight * total, targets

    monkeypatch.setattr(oracle, "summed_loss", summed_loss)


# Split in two, a vocabulary of 97 has 64 ids on the first rank, and one of 141 has 128.
@pytest.mark.parametrize(
    ("student", "teacher", "objective", "ranks", "parallel"),
    [
        (
            ("gpt2", VOCAB),
            ("qwen3", 141),
            {"temperature": 2.0, "ce_weight": 0.25},
            4,
            {"tensor": 2, "shard": "weights"},
        ),
        (("llama", 141), ("gpt2", VOCAB), {}, 2, {"tensor": 2, "sequence": True}),
        (("gpt2", VOCAB), ("llama", VOCAB), {"teacher_quantize": "nf4", "ce_weight": 0.5}, 3, {"shard": "weights"}),
    ],
    ids=["larger teacher", "larger student", "nf4"],
)
def test_it_trains_as_pytorch_does(lab, monkeypatch, student, teacher, objective, ranks, parallel):
    student, teacher = make_model(lab, *student), make_model(lab, *teacher)
    held_out = lab.rows(4)
    config = config_for(lab, student, teacher, objective=objective, parallel=parallel, data={"eval": held_out})
    launch = lab.run(config, ranks=ranks)
    trained = oracle.load_model(launch.output / "latest")
    plain = oracle.mean_loss(trained, oracle.read_rows(held_out, SEQ_LEN))
    assert launch.records("eval")[0]["loss"] == pytest.approx(plain, rel=3e-5)

    if "teacher_quantize" in objective:
        nf4, rounded = pytest.importorskip("bitsandbytes").functional, oracle.load_model(teacher)
        for weight in rounded.model.layers.parameters():
            if weight.ndim == 2:
                weight.data = nf4.dequantize_4bit(*nf4.quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
        rounded.save_pretrained(teacher := lab.path("rounded"))
    temperature, ce_weight = objective.get("temperature", 1), objective.get("ce_weight", 0)
    distilling(monkeypatch, teacher, temperature, ce_weight)
    assert_close(launch.records("step"), oracle.Training(config).steps)
    for step in launch.records("step"):
        terms = (1 - ce_weight) * temperature**2 * step["kl"] + ce_weight * step["cross_entropy"]
        assert step["loss"] == pytest.approx(terms)


@cpu_only
def test_the_two_heads_keep_in_step_over_several_chunks(lab, monkeypatch):
    student, teacher = make_model(lab, "granite", logits_scaling=3), make_model(lab, "gemma2", **CAPPED)
    config = config_for(lab, student, teacher, data={"train": lab.stream(8, 150), "seq_len": 150}, duration=2)
    config["batch"] = {"global": 4, "micro": 4}
    distilling(monkeypatch, teacher)
    assert_close(lab.run(config).records("step"), oracle.Training(config).steps)


@gpu_only
def test_in_bf16(lab):
    config = config_for(lab, make_model(lab, "gpt2"), make_model(lab, "llama", 141), duration=1)
    config["objective"] |= {"temperature": 2, "ce_weight": 0.1}
    (rounded,), (full,) = (lab.run(config | {"precision": each}).records("step") for each in ("bf16", "fp32"))
    for name in "kl", "cross_entropy", "grad_norm":
        assert rounded[name] == pytest.approx(full[name], rel=2**-5)


def test_exact_with_an_adapter(lab):
    student, teacher = make_model(lab, "gpt2"), make_model(lab, "gpt2", n_layer=1)
    lab.assert_exact(config_for(lab, student, teacher, model={"lora": {"rank": 4}}, precision="auto"), stop_after=1)


@cpu_only
def test_the_teacher_is_part_of_the_run_and_of_its_plan(lab):
    student, teacher = make_model(lab, "gpt2"), make_model(lab, "llama")
    config = config_for(lab, student, teacher, exact=True)
    expected = untimed(lab.run(config).history("step"))
    output = lab.run(config, "--stop-after", 1).output
    other = merged(config, {"objective": {"teacher": make_model(lab, "qwen2")}})
    assert "objective.teacher holds another model" in lab.refusal(other, output=output)
    moved = merged(config, {"objective": {"teacher": str(shutil.move(teacher, lab.path("moved")))}})
    assert "objective.teacher" in lab.refusal(config, output=output)
    assert untimed(lab.run(moved, output=output).history("step")) == expected

    teacher = Path(moved["objective"]["teacher"])
    with_it, alone = (lab.run(each, command="plan").records("plan")[0] for each in (moved, moved | {"objective": {}}))
    assert with_it["memory"]["weights"] - alone["memory"]["weights"] >= 4 * oracle.load_model(teacher).num_parameters()
    assert f"teacher llama from {teacher}" in lab.run(moved, command="plan", table=True).stdout

    hub = MockHub()
    try:
        files = {path.name: path.read_bytes() for path in teacher.iterdir()}
        hub.push("acme/teacher", files)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(lab.path("home")), "HF_HUB_OFFLINE": "0"}
        named = merged(config, {"objective": {"teacher": "acme/teacher"}})
        output = lab.run(named, "--stop-after", 1, env=env).output
        hub.push("acme/teacher", files | {"model.safetensors": b"another"})
        assert untimed(lab.run(named, output=output, env=env).history("step")) == expected
    finally:
        hub.close()


@cpu_only
def test_a_teacher_that_does_not_fit_is_refused(lab):
    student = make_model(lab, "gpt2")
    swapped = {f"t{index}": {40: 41, 41: 40}.get(index, index) for index in range(VOCAB)}
    for teacher, changes, words in [
        (make_model(lab, "llama", tokens=swapped), {}, 'the id 40 is "t40" to the one, and "t41" to the other'),
        (make_model(lab, "llama", 141, tokens={}), {}, "nothing shows that the rest is padding"),
        (make_model(lab, "gpt2", n_positions=8), {}, "its context of 8 positions"),
        (make_model(lab, "llama", num_key_value_heads=3), {"parallel": {"tensor": 2}}, "the teacher's 3 key-value"),
        (student, {"optimizer": {"type": "kfac"}}, "does not go with objective.type distillation"),
    ]:
        config = config_for(lab, student, teacher, **changes)
        assert words in lab.refusal(config, command="plan", ranks=2)
    assert "objective.teacher is missing" in lab.refusal(config | {"objective": {"type": "distillation"}})
