#include "model/layout.h"

#include <fmt/format.h>

#include <cmath>

namespace trainer {
namespace {

constexpr float kInitialDeviation = 0.02F;

// A linear layer as the Hugging Face modules that it stacks.
struct Modules {
  std::vector<std::pair<std::string, int64_t>> names_and_outputs;
  int64_t inputs = 0;
  int64_t bands = 1;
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
            .qkv = {{{block + "attn.c_attn", heads.qkv_width()}}, model.width, 3},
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

  // All that follows belongs to it. See Piece::layer.
  void enter_layer(int64_t layer) { layer_ = layer; }

  // Matrix products are much faster on whole tiles. The extra rows are zero and are never saved.
  Slot vocabulary(const std::string& module) {
    return add(
        {{module + ".weight", Piece::Form::kMatrix, model_.vocab, model_.width, Split::kRows, 1, 0, kInitialDeviation}},
        64);
  }

  Slot positions(const std::string& module) {
    return add({{module + ".weight", Piece::Form::kMatrix, model_.context, model_.width, Split::kNone, 1, 0,
                 kInitialDeviation}});
  }

  Slot matrix(const Modules& modules, Split split, float deviation, int64_t multiple = 1) {
    const auto form = model_.family == "gpt2" ? Piece::Form::kTransposed : Piece::Form::kMatrix;
    std::vector<Piece> pieces;
    for (const auto& [name, outputs] : modules.names_and_outputs) {
      pieces.push_back({name + ".weight", form, outputs, modules.inputs, split, modules.bands, 0, deviation});
      pieces.back().role = Piece::Role::kDenseWeight;
    }
    const Slot slot = add(pieces, multiple);
    table_.add_dense_layer({modules.names_and_outputs.front().first, layer_, slot.rows, slot.cols, slot});
    return slot;
  }

  Slot bias(const Modules& modules, Split split = Split::kNone, int64_t multiple = 1) {
    std::vector<Piece> pieces;
    for (const auto& [name, outputs] : modules.names_and_outputs) {
      pieces.push_back({.name = name + ".bias", .rows = outputs, .split = split, .bands = modules.bands});
    }
    return add(pieces, multiple);
  }

  LayerSlots norm(const std::string& module, int64_t size) {
    LayerSlots slots{add({{.name = module + ".weight", .rows = size, .mean = 1}})};
    if (model_.norm == NormKind::kLayer) slots.bias = bias({{{module, size}}});
    return slots;
  }

 private:
  Slot add(std::vector<Piece> pieces, int64_t multiple = 1) {
    for (Piece& piece : pieces) piece.layer = layer_;
    return table_.add(std::move(pieces), multiple);
  }

  const Architecture& model_;
  ParameterTable& table_;
  int64_t layer_ = 0;
};

}  // namespace

TransformerLayout::TransformerLayout(const Architecture& model, int64_t granule, int ranks, bool splits_tokens)
    : table(granule, ranks), blocks(model.layers) {
  Builder add(model, table);
  const bool gpt2 = model.family == "gpt2";
  // As in GPT-2, the layers that write to the residual stream start smaller, so that its size ignores the depth.
  const float out_deviation = kInitialDeviation / std::sqrt(2.0F * static_cast<float>(model.layers));
  const int64_t ffn_multiple = Architecture::ffn_multiple(ranks);
  const auto for_blocks = [&](const auto& visit) {
    for (int64_t layer = model.layers - 1; layer >= 0; --layer) {
      add.enter_layer(layer);
      visit(blocks[layer], name_block(model, layer));
    }
  };
  // Each bucket is a collective, so those that differ only in how they are shared stay one where nothing is.
  const auto close_if_split = [&](bool decays, Sharing sharing) {
    if (ranks > 1) table.close_bucket(decays, sharing);
  };

  add.enter_layer(model.layers);
  if (!model.tied) head = add.vocabulary("lm_head");
  table.close_bucket(/*decays=*/true);
  for_blocks([&](BlockSlots& block, const BlockNames& names) {
    block.qkv.weight = add.matrix(names.qkv, Split::kRows, kInitialDeviation);
    block.attention_out.weight = add.matrix(names.attention_out, Split::kColumns, out_deviation);
    block.ffn_in.weight = add.matrix(names.ffn_in, Split::kRows, kInitialDeviation, ffn_multiple);
    block.ffn_out.weight = add.matrix(names.ffn_out, Split::kColumns, out_deviation, ffn_multiple);
    table.close_bucket(/*decays=*/true);
  });
  add.enter_layer(0);
  embedding = add.vocabulary(gpt2 ? "transformer.wte" : "model.embed_tokens");
  if (model.tied) head = embedding;
  close_if_split(/*decays=*/true, Sharing::kSplit);
  if (!model.rope) positions = add.positions("transformer.wpe");
  table.close_bucket(/*decays=*/true, Sharing::kCopied);

  for_blocks([&](BlockSlots& block, const BlockNames& names) {
    if (model.qkv_bias) block.qkv.bias = add.bias(names.qkv, Split::kRows);
    if (model.ffn_bias) block.ffn_in.bias = add.bias(names.ffn_in, Split::kRows, ffn_multiple);
  });
  close_if_split(/*decays=*/false, Sharing::kSplit);
  // All heads share these, and each rank has only some of the heads.
  for_blocks([&](BlockSlots& block, const BlockNames& names) {
    if (model.qk_norm) block.q_norm = add.norm(names.q_norm, model.heads.size).weight;
    if (model.qk_norm) block.k_norm = add.norm(names.k_norm, model.heads.size).weight;
  });
  close_if_split(/*decays=*/false, Sharing::kPartial);
  // These get their gradient from the residual stream.
  for_blocks([&](BlockSlots& block, const BlockNames& names) {
    block.attention_norm = add.norm(names.attention_norm, model.width);
    block.ffn_norm = add.norm(names.ffn_norm, model.width);
    if (model.attention_out_bias) block.attention_out.bias = add.bias(names.attention_out);
    if (model.ffn_bias) block.ffn_out.bias = add.bias(names.ffn_out);
  });
  add.enter_layer(model.layers);
  final_norm = add.norm(gpt2 ? "transformer.ln_f" : "model.norm", model.width);
  table.close_bucket(/*decays=*/false, splits_tokens ? Sharing::kPartial : Sharing::kCopied);
}

}  // namespace trainer
