#include "model/layout.h"

#include <fmt/core.h>

#include <cmath>

namespace trainer {
namespace {

constexpr float kInitialDeviation = 0.02F;

// A linear layer as the Hugging Face modules that it stacks.
struct Modules {
  std::vector<std::pair<std::string, int64_t>> names_and_outputs;
  int64_t inputs = 0;
};

struct BlockNames {
  std::string attention_norm, ffn_norm, q_norm, k_norm;
  Modules qkv, attention_out, ffn_in, ffn_out;
};

BlockNames name_block(const Architecture& model, int64_t layer) {
  const Heads& heads = model.heads;
  if (model.family == "gpt2") {
    const std::string block = fmt::format("transformer.h.{}.", layer);
    return {.attention_norm = block + "ln_1",
            .ffn_norm = block + "ln_2",
            .qkv = {{{block + "attn.c_attn", heads.qkv_width()}}, model.width},
            .attention_out = {{{block + "attn.c_proj", model.width}}, heads.out_width()},
            .ffn_in = {{{block + "mlp.c_fc", model.ffn_width}}, model.width},
            .ffn_out = {{{block + "mlp.c_proj", model.width}}, model.ffn_width}};
  }
  const std::string block = fmt::format("model.layers.{}.", layer);
  const std::string attention = block + "self_attn.";
  const int64_t kv_width = heads.key_value * heads.size;
  return {
      .attention_norm = block + "input_layernorm",
      .ffn_norm = block + "post_attention_layernorm",
      .q_norm = attention + "q_norm",
      .k_norm = attention + "k_norm",
      .qkv = {{{attention + "q_proj", heads.out_width()},
               {attention + "k_proj", kv_width},
               {attention + "v_proj", kv_width}},
              model.width},
      .attention_out = {{{attention + "o_proj", model.width}}, heads.out_width()},
      .ffn_in = {{{block + "mlp.gate_proj", model.ffn_width}, {block + "mlp.up_proj", model.ffn_width}}, model.width},
      .ffn_out = {{{block + "mlp.down_proj", model.width}}, model.ffn_width}};
}

class Builder {
 public:
  Builder(const Architecture& model, ParameterTable& table) : model_(model), table_(table) {}

  Slot lookup_table(const std::string& module, int64_t rows, int64_t padded_rows) {
    return table_.add({{module + ".weight", Piece::Form::kMatrix, {0, rows, model_.width}, 0, kInitialDeviation}},
                      padded_rows);
  }

  Slot matrix(const Modules& modules, float deviation) {
    const auto form = model_.family == "gpt2" ? Piece::Form::kTransposed : Piece::Form::kMatrix;
    std::vector<Piece> pieces;
    for (const auto& [name, outputs] : modules.names_and_outputs) {
      pieces.push_back({name + ".weight", form, {0, outputs, modules.inputs}, 0, deviation});
    }
    return table_.add(pieces);
  }

  Slot bias(const Modules& modules) {
    std::vector<Piece> pieces;
    for (const auto& [name, outputs] : modules.names_and_outputs) {
      pieces.push_back({.name = name + ".bias", .slot = {.rows = outputs}});
    }
    return table_.add(pieces);
  }

  LayerSlots norm(const std::string& module, int64_t size) {
    LayerSlots slots{table_.add({{.name = module + ".weight", .slot = {.rows = size}, .mean = 1}})};
    if (model_.norm == NormKind::kLayer) slots.bias = bias({{{module, size}}});
    return slots;
  }

 private:
  const Architecture& model_;
  ParameterTable& table_;
};

}  // namespace

TransformerLayout::TransformerLayout(const Architecture& model, int64_t granule)
    : table(granule), blocks(model.layers) {
  Builder add(model, table);
  const bool gpt2 = model.family == "gpt2";
  // As in GPT-2, the layers that write to the residual stream start smaller, so that its size ignores the depth.
  const float out_deviation = kInitialDeviation / std::sqrt(2.0F * static_cast<float>(model.layers));

  if (!model.tied) {
    head = add.lookup_table("lm_head", model.vocab, model.padded_vocab());
    head_bucket = table.close_bucket(/*decays=*/true);
  }
  for (int64_t layer = model.layers - 1; layer >= 0; --layer) {
    const BlockNames names = name_block(model, layer);
    BlockSlots& block = blocks[layer];
    block.qkv.weight = add.matrix(names.qkv, kInitialDeviation);
    block.attention_out.weight = add.matrix(names.attention_out, out_deviation);
    block.ffn_in.weight = add.matrix(names.ffn_in, kInitialDeviation);
    block.ffn_out.weight = add.matrix(names.ffn_out, out_deviation);
    block.bucket = table.close_bucket(/*decays=*/true);
  }
  embedding = add.lookup_table(gpt2 ? "transformer.wte" : "model.embed_tokens", model.vocab, model.padded_vocab());
  if (!model.rope) positions = add.lookup_table("transformer.wpe", model.context, model.context);
  if (model.tied) head = embedding;
  embedding_bucket = table.close_bucket(/*decays=*/true);

  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const BlockNames names = name_block(model, layer);
    BlockSlots& block = blocks[layer];
    block.attention_norm = add.norm(names.attention_norm, model.width);
    block.ffn_norm = add.norm(names.ffn_norm, model.width);
    if (model.qk_norm) {
      block.q_norm = add.norm(names.q_norm, model.heads.size).weight;
      block.k_norm = add.norm(names.k_norm, model.heads.size).weight;
    }
    if (model.qkv_bias) block.qkv.bias = add.bias(names.qkv);
    if (model.attention_out_bias) block.attention_out.bias = add.bias(names.attention_out);
    if (model.ffn_bias) {
      block.ffn_in.bias = add.bias(names.ffn_in);
      block.ffn_out.bias = add.bias(names.ffn_out);
    }
  }
  final_norm = add.norm(gpt2 ? "transformer.ln_f" : "model.norm", model.width);
  vector_bucket = table.close_bucket(/*decays=*/false);
}

int64_t count_parameters(const Architecture& model) {
  const TransformerLayout layout(model, /*granule=*/1);
  int64_t count = 0;
  for (const Piece& piece : layout.table.pieces()) count += piece.slot.size();
  return count;
}

}  // namespace trainer
