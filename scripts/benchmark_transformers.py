"""Training with transformers, for scripts/benchmark. It prints a line after each step, as `trainer --json` does.

Usage: benchmark_transformers.py eager|compiled fp32|autocast|bf16 PLAN, where PLAN is the output of
`trainer plan --json`. Under `bf16` the weights and AdamW's state are bf16 too, which is less exact than `trainer` is.
With `model.lora`, it trains PEFT's adapter. A new model must have experts.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


def with_adapter(model: torch.nn.Module, lora: dict[str, Any]) -> torch.nn.Module:
    """The adapter has the model's type, which in bf16 is faster than PEFT's own choice of fp32."""
    import peft

    options = peft.LoraConfig(
        r=lora["rank"], lora_alpha=lora["alpha"], lora_dropout=lora["dropout"], target_modules=lora["targets"]
    )
    return peft.get_peft_model(model, options, autocast_adapter_dtype=False)


def with_experts(plan: dict[str, Any], dtype: torch.dtype) -> Any:
    """The new model of a plan. It balances its experts too, though by each micro-batch."""
    model = plan["config"]["model"]
    shape = transformers.AutoConfig.for_model(
        model["type"],
        num_hidden_layers=model["layers"],
        hidden_size=model["width"],
        num_attention_heads=model["heads"],
        num_key_value_heads=model["kv_heads"],
        intermediate_size=model["ffn_width"],
        moe_intermediate_size=model["ffn_width"],
        num_local_experts=model["experts"],
        num_experts_per_tok=model["active_experts"],
        vocab_size=model["vocab"],
        norm_topk_prob=True,
        output_router_logits=True,
        router_aux_loss_coef=0.01,
    )
    made = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    if made.num_parameters() != plan["parameters"]:
        raise ValueError("transformers' model and trainer's differ in their number of parameters")
    return made.train()


def read_rows(data: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Their ids and their labels."""
    if data["train"].endswith(".npy"):
        rows = torch.from_numpy(np.load(data["train"]).astype(np.int64)).unfold(0, data["seq_len"], data["seq_len"])
        return rows, rows
    records = [json.loads(line) for line in Path(data["train"]).read_text().splitlines()]
    return torch.tensor([each["input_ids"] for each in records]), torch.tensor([each["labels"] for each in records])


def main() -> None:
    mode, precision, plan = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    config = plan["config"]
    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    if config["model"]["from"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(config["model"]["from"], dtype=dtype).train()
    else:
        model = with_experts(plan, dtype)
    if config["model"]["lora"]:
        with_adapter(model, config["model"]["lora"])  # in place
    if mode == "compiled":
        # The blocks share their code, so this takes a fraction of the time of compiling the whole model.
        for block in model.model.layers:
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=config["optimizer"]["lr"], fused=True)
    ids, labels = (rows.split(config["batch"]["global"]) for rows in read_rows(config["data"]))
    for batch_ids, batch_labels in itertools.cycle(zip(ids, labels)):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = model(input_ids=batch_ids, labels=batch_labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print('{"event":"step"}', flush=True)


if __name__ == "__main__":
    main()
