"""Folders of models and tokenizers mean here what they mean to transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from runs import SEQ_LEN, TRAINER, untimed

transformers = pytest.importorskip("transformers", reason="is not installed; see scripts/test --with-pytorch")
families = pytest.importorskip("families")
oracle = pytest.importorskip("oracle")


def edit_config(folder, edit):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def save_tokenizer(folder, definition, **tokens):
    library = transformers.PreTrainedTokenizerFast(
        tokenizer_object=families.reference(definition), eos_token="</s>", **tokens
    )
    library.save_pretrained(folder)
    return library


def save_lines(lab, records):
    (path := lab.path("records.jsonl")).write_text("\n".join(map(json.dumps, records)))
    return str(path)


def assert_evaluates_as(lab, folder, data, rows, **options):
    config = oracle.config_from(lab, folder, data={"eval": data} | options)
    [record] = lab.run(config, command="eval").records("eval")
    total, targets = oracle.summed_loss(oracle.load_model(folder), rows)
    assert (record["loss"], record["targets"]) == (pytest.approx(total.item() / targets, rel=1e-6), targets)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("gpt2", {}),
        ("llama", {"head_dim": 8, "num_key_value_heads": 6}),
        ("qwen2", {"head_dim": 2, "hidden_size": 64, "num_attention_heads": 32, "num_key_value_heads": 32}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 32}),
    ],
)
def test_a_setting_that_is_left_out_has_the_familys_default(lab, family, settings):
    folder = oracle.make_model(lab.path("model"), family, settings)
    needed = {"model_type", "vocab_size", *oracle.GPT2, *oracle.LLAMA}
    needed -= {"head_dim", "num_key_value_heads", "max_position_embeddings"}
    edit_config(folder, lambda config: {key: config[key] for key in needed & config.keys()})
    assert_evaluates_as(lab, folder, data := lab.rows(7), oracle.read_rows(data, SEQ_LEN))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 0.02}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_rare_settings_are_honoured(lab, family, settings):
    folder = oracle.make_model(lab.path("model"), family, settings)
    assert_evaluates_as(lab, folder, data := lab.rows(7), oracle.read_rows(data, SEQ_LEN))


@pytest.mark.parametrize(
    "key, value",
    [("hidden_act", "gelu"), ("layer_types", ["full_attention", "sliding_attention"]), ("is_causal", False)],
)
def test_other_rare_settings_are_refused(lab, key, value):
    edit_config(folder := oracle.make_model(lab.path("model"), "qwen3"), lambda config: config | {key: value})
    assert key in lab.refusal(oracle.config_from(lab, folder))


@pytest.mark.parametrize("template", ["llama3", "none"])
def test_a_row_has_one_start_token_and_its_end_is_a_target_though_it_also_pads(lab, template):
    end = "<|eot_id|>" if template == "llama3" else "</s>"
    library = save_tokenizer(folder := lab.path("model"), families.make("llama3"), pad_token=end)
    settings = {"vocab_size": 1536, "pad_token_id": library.pad_token_id, "eos_token_id": library.pad_token_id}
    oracle.make_model(folder, "llama", settings)

    def turn(role):
        return f"<|start_header_id|>{role}<|end_header_id|>\n\n"

    chat = f"<|begin_of_text|>{turn('user')}Who reads?{end}{turn('assistant')}"
    prompt = library.encode(chat if template == "llama3" else "<s>Who reads?", add_special_tokens=False)
    reply = library.encode("We do." + end, add_special_tokens=False)
    assert library.convert_ids_to_tokens(library.encode("")) == ["<s>"]  # which a template must not get as well
    data = save_lines(lab, [{"prompt": "Who reads?", "completion": "We do."}])
    rows = [(prompt + reply, [-100] * len(prompt) + reply)]
    assert_evaluates_as(lab, str(folder), data, rows, chat_template=template, seq_len=99)


def test_ids_beyond_16_bits_survive_the_cache_and_prepared_data(lab):
    definition, high = families.make("gpt2"), 66_001
    vocab = definition["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    vocab |= {f"unused {index}": index for index in range(len(vocab), high)}
    vocab["unused"], vocab["z"] = vocab["z"], high
    library = save_tokenizer(folder := lab.path("tokenizer"), definition)
    text = "a z,z;z, " * 9
    ids = [*library.encode(text), library.eos_token_id]
    assert high in ids[:8]
    np.save(stream := lab.path("ids.npy"), ids)
    rows = [{"input_ids": window} for window, _ in oracle.read_rows(str(stream), SEQ_LEN)]
    documents, prepared = save_lines(lab, [{"text": text}]), lab.path("mds")
    flags = ["--tokenizer", folder, "--seq-len", str(SEQ_LEN), "--out", prepared]
    subprocess.run([TRAINER, "prepare", documents, *flags], check=True)

    def run(train):
        data = {"tokenizer": str(folder), "shuffle": False}
        return lab.run(lab.config(str(train), duration=1, model={"width": 8, "vocab": None}, data=data, polyak=None))

    expected = untimed((first := run(stream)).records("step"))
    for train in documents, prepared, save_lines(lab, rows):
        assert untimed(run(train).records("step")) == expected
    assert transformers.AutoConfig.from_pretrained(first.output / "latest").eos_token_id == library.eos_token_id
