"""`trainer sample`, against transformers."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from runs import DEVICE, PATIENCE_S, TRAINER, Lab, cpu_only, gpu_only

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see scripts/test --with-pytorch")
transformers = pytest.importorskip("transformers")
oracle = pytest.importorskip("oracle")
families = pytest.importorskip("families")

PROMPT = "It's late, 河边"
GREEDY = ("--temperature", 0, "--max-new-tokens", 8)
CHATML = r"""{%- for turn in messages -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' -}}
  {{- turn.content -}}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
"""
MODELS = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "llama": ("llama2_legacy", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen", {}),
    "qwen3": ("llama3", {}),
}


def launch(folder: Path, *options: object, prompt: str = PROMPT) -> subprocess.CompletedProcess[bytes]:
    command = [TRAINER, "sample", folder, "--prompt", os.fsencode(prompt), "--device", DEVICE, *map(str, options)]
    return subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=False)


def sample(folder: Path, *options: object, prompt: str = PROMPT) -> str:
    done = launch(folder, *options, prompt=prompt)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().removesuffix("\n")


def refusal(folder: Path, *options: object, prompt: str = PROMPT) -> str:
    done = launch(folder, *options, prompt=prompt)
    assert (done.returncode, done.stdout) == (2, b""), done.stderr
    return done.stderr.decode()


def make(lab: Lab, family: str = "qwen2", **settings: object) -> Path:
    structure, own_settings = MODELS[family]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=families.reference(families.make(structure)), eos_token="</s>", chat_template=CHATML
    )
    folder = lab.path("model")
    # With smaller matrices the biases decide, and one token is repeated whatever came before.
    shared = {"vocab_size": len(tokenizer), "eos_token_id": 2, "initializer_range": 0.3}
    oracle.make_model(folder, family, shared | own_settings | settings)
    tokenizer.save_pretrained(folder)
    return folder


class Greedy:
    """What transformers makes of a prompt."""

    def __init__(self, folder: Path, prompt: str | list[dict] = PROMPT, chat: bool = False) -> None:
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if chat:
            messages = turns(prompt) if isinstance(prompt, str) else prompt
            self.prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        else:
            self.prompt = self.tokenizer.encode(prompt) or [self.tokenizer.eos_token_id]
        ids = torch.tensor([self.prompt])
        whole = oracle.load_model(folder).generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=8
        )
        self.new = whole[0, len(self.prompt) :].tolist()

    def text(self, new_tokens: int | None = None, with_prompt: bool = True) -> str:
        ids = (self.prompt if with_prompt else []) + self.new[:new_tokens]
        return self.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("family", MODELS)
def test_greedy_text(lab: Lab, family: str) -> None:
    folder = make(lab, family)
    expected = Greedy(folder, PROMPT + " and")
    assert len(set(expected.new)) > 3
    assert sample(folder, *GREEDY, prompt=PROMPT + " and") == expected.text()


@cpu_only
def test_a_reply_and_an_empty_prompt(lab: Lab) -> None:
    folder = make(lab)
    assert sample(folder, *GREEDY, "--chat") == Greedy(folder, chat=True).text(with_prompt=False)
    assert sample(folder, *GREEDY, prompt="") == Greedy(folder, "").text()


@cpu_only
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_each_file_may_name_a_stop_token(lab: Lab, name: str) -> None:
    folder = make(lab)
    expected = Greedy(folder)
    stop = expected.new[3]
    change = {"eos_token_id": [2, stop]}
    if name == "tokenizer_config.json":
        change = {"eos_token": expected.tokenizer.convert_ids_to_tokens(stop)}
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    assert sample(folder, *GREEDY) == expected.text(expected.new.index(stop))


@cpu_only
def test_the_seed_and_the_cuts(lab: Lab) -> None:
    folder = make(lab)
    first, again, other = (sample(folder, "--max-new-tokens", 8, "--seed", seed) for seed in (1, 1, 2))
    greedy = sample(folder, *GREEDY)
    assert first == again and len({first, other, greedy}) == 3
    for cut in ("--top-k", 1), ("--top-p", 0), ("--temperature", 1e-6):
        assert sample(folder, "--max-new-tokens", 8, *cut) == greedy


def answers(folder: Path, *options: object, **how: object) -> list[dict]:
    command = [TRAINER, "sample", folder, "--json", "--device", DEVICE, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **how)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def write_prompts(lab: Lab, *records: object) -> Path:
    (path := lab.path("prompts.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def turns(*texts: str, system: str | None = None) -> list[dict]:
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def test_a_file_of_prompts(lab: Lab) -> None:
    folder = make(lab)
    chats = [turns("Hi"), turns("a", "b", "c", system="Be brief."), turns(PROMPT), turns("When?")]
    expected = [Greedy(folder, chat, chat=True) for chat in chats]
    # One answer ends early, and a later prompt takes its row.
    stop = expected[0].new[2]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, stop]}))
    lengths = [each.new.index(stop) if stop in each.new else None for each in expected]
    records = [{"messages": chats[0], "id": 7}, {"prompt": "c", "messages": chats[1]}, {"prompt": chats[2]}]
    records += [{"messages": turns("When?", "Now.")}, {"prompt": PROMPT}]
    made = answers(folder, "--prompts", write_prompts(lab, *records), *GREEDY, "--batch-size", 2)
    assert [each["text"] for each in made[:4]] == [
        each.text(length, with_prompt=False) for each, length in zip(expected, lengths)
    ]
    assert (made[0]["id"], made[0]["end"], made[0]["tokens"]) == (7, "stop", lengths[0] + 1)
    assert made[4:] == answers(folder, "--prompt", PROMPT, *GREEDY)
    assert PROMPT + made[4]["text"] == Greedy(folder).text()


@cpu_only
def test_drawn_answers_do_not_follow_the_batch_and_bad_records_are_named(lab: Lab) -> None:
    folder, options = make(lab), ("--system", "Be brief.", "--max-new-tokens", 8)
    records = [{"prompt": "a"}, {"prompt": "a", "seed": 5}, {"messages": turns("b c")}]
    alone = [("a", "--seed", 3), ("a", "--seed", 5), ("b c", "--seed", 3)]
    piped = write_prompts(lab, *records).read_text()
    texts = [each["text"] for each in answers(folder, "--prompts", "/dev/stdin", "--seed", 3, *options, input=piped)]
    assert texts == [answers(folder, "--prompt", *words, *options)[0]["text"] for words in alone]
    assert texts[0] != texts[1]

    for record, why in (
        ({"question": "a"}, 'a record needs "prompt" or "messages"'),
        ({"prompt": 5}, "expected a list of messages"),
        ({"messages": []}, "the conversation has no turn"),
        ({"prompt": PROMPT * 99}, "its [0-9,]+ tokens are more than the model's context"),
    ):
        command = [TRAINER, "sample", folder, "--prompts", write_prompts(lab, records[0], record)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        assert (done.returncode, done.stdout) == (2, "") and re.search(f"prompts.jsonl: line 2: {why}", done.stderr)


@cpu_only
def test_the_defaults_are_those_of_generation_config(lab: Lab) -> None:
    folder, short = make(lab), ("--max-new-tokens", 8)

    def under(settings: dict, *options: object) -> str:
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return sample(folder, *options)

    greedy, plain = under({}, *GREEDY), under({}, *short)
    stated = {"do_sample": True, "temperature": 2, "top_p": 0.9, "max_new_tokens": 8}
    assert under(stated) == under({}, *short, "--temperature", 2, "--top-p", 0.9, "--top-k", 50) != plain
    assert under(stated, "--temperature", 1, "--top-k", 0, "--top-p", 1) == plain != greedy
    assert under(stated | {"do_sample": False}) == under(stated | {"top_k": 1}) == greedy
    assert under({"do_sample": False, "repetition_penalty": 1.1}, *short, "--top-p", 1) == plain
    assert b"not applied: repetition_penalty" in launch(folder, *short).stderr
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    assert "generation_config.json: top_p: must be at least 0 and at most 1" in refusal(folder)


@cpu_only
def test_a_conversation_at_a_terminal(lab: Lab) -> None:
    folder = make(lab, max_position_embeddings=4096)
    keyboard, terminal = os.openpty()
    command = [TRAINER, "sample", folder, "--device", "cpu", "--system", "Be brief.", "--temperature", "0"]
    with subprocess.Popen(
        [*command, "--max-new-tokens", "8", "--json"], stdin=terminal, stdout=subprocess.PIPE
    ) as chat:
        os.write(keyboard, b"Hi\n\none\\\ntwo\n" + b"x\xff\n/new\nHi\n\x04")
        first, second, third = (json.loads(line)["text"] for line in chat.stdout)
    assert chat.returncode == 0 and first == third
    assert second == Greedy(folder, turns("Hi", first, "one\ntwo", system="Be brief."), chat=True).text(
        with_prompt=False
    )

    with subprocess.Popen([*command, "--max-new-tokens", "4000"], stdin=terminal, stdout=subprocess.PIPE) as chat:
        os.write(keyboard, b"Hi\n")
        chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        os.write(keyboard, b"\x04")
        assert len(chat.stdout.read()) < 4000
    assert chat.returncode == 0
    os.close(keyboard), os.close(terminal)

    # The oldest turns make room, and without a template each line stands alone.
    narrow = make(lab, max_position_embeddings=64)
    assert len(answers(narrow, *GREEDY, input="Hi\n" * 6)) == 6
    (narrow / "chat_template.jinja").unlink()
    assert answers(narrow, *GREEDY, input="a\nb\n")[1:] == answers(narrow, *GREEDY, "--prompt", "b")


@cpu_only
def test_a_runs_samples_follow_the_template(lab: Lab) -> None:
    folder = make(lab)
    (text := lab.path("text.txt")).write_text("the tide turns twice a day\n" * 30)
    chats = write_prompts(lab, {"messages": turns("a", "b")})
    config = {"duration": 1, "device": "cpu", "model": {"from": str(folder)}, "optimizer": {"lr": 0}}
    history = turns("a", "b", "c")
    for train, prompt, chat in (chats, "Hi", True), (text, history, True), (text, "Hi", False):
        changes = {
            "data": {"train": str(train), "seq_len": 60},
            "eval": {"prompt": prompt, "temperature": 0, "max_new_tokens": 8},
        }
        (record,) = lab.run(config | changes).records("sample")
        assert (record["prompt"], record.get("reply", False)) == (prompt, chat)
        assert record["text"] == Greedy(folder, prompt, chat=chat).text(with_prompt=False)
    (folder / "chat_template.jinja").unlink()
    assert "eval.prompt: " in lab.refusal(config | changes | {"eval": {"prompt": history}})


@cpu_only
def test_text_cannot_steer_a_terminal(lab: Lab) -> None:
    folder, prompt = make(lab), "one\n\x1b[2Jtwo"
    assert sample(folder, *GREEDY, prompt=prompt).startswith(prompt)
    reader, terminal = os.openpty()
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb") as output:
        command = [TRAINER, "sample", folder, "--prompt", prompt, "--device", DEVICE, *map(str, GREEDY)]
        subprocess.run(command, stdout=output, timeout=PATIENCE_S, check=True)
        assert screen.read(4096).startswith(b"one\r\n\\u001b[2Jtwo")


def test_a_full_context_ends_the_text(lab: Lab) -> None:
    expected = Greedy(make(lab))
    folder = make(lab, max_position_embeddings=len(expected.prompt) + 2)
    done = launch(folder, *GREEDY)
    assert (done.returncode, done.stdout.decode()) == (0, expected.text(3) + "\n")
    assert b"is full" in done.stderr
    assert "more than the model's context" in refusal(folder, prompt=PROMPT * 3)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=gpu_only)])
def test_a_run_on_bytes_has_learnt_its_text(lab: Lab, precision: str) -> None:
    text = lab.path("text.txt")
    text.write_text("año € " * 400)
    config = lab.config(str(text), duration=60, device="cpu", optimizer={"lr": 5e-3}, polyak=None)
    run = lab.run(config | {"model": {"type": "llama", "layers": 1, "width": 32, "heads": 1}})
    for folder in run.output, run.output / "step-60":
        assert sample(folder, *GREEDY, "--precision", precision, prompt="añ") == "año € a\ufffd"
    assert "has no chat template" in refusal(run.output, "--chat")


@cpu_only
def test_refusals(lab: Lab) -> None:
    assert "is not a folder; a model on the hub is named" in refusal(lab.folder / "absent")
    assert "neither a config.json nor a checkpoint" in refusal(lab.folder)
    folder = make(lab)
    assert "--prompt: it is not UTF-8 at byte 1" in refusal(folder, prompt="a\udcff")
    assert "bf16 needs a GPU" in refusal(folder, "--precision", "bf16")
    assert "outside the model's vocabulary of 50" in refusal(make(lab, vocab_size=50))

    (folder / "chat_template.jinja").write_text("\n{% include 'other' %}")
    assert "line 2: include is refused" in refusal(folder, "--chat")
    model = oracle.load_model(folder)
    model.model.norm.weight.data[3] = torch.nan
    model.save_pretrained(folder)
    assert "model.norm.weight has values that are not finite" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors" in refusal(folder)
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal(folder)


@gpu_only
def test_a_shape_that_the_gpu_lacks_is_refused(lab: Lab) -> None:
    assert "not 16; use --device cpu" in refusal(make(lab, head_dim=16))
