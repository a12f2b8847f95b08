// The time for a token of each row, as the host sees it, from a new model in bf16.
#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "config/recipe.h"
#include "generate/generator.h"
#include "kernels/devices.h"
#include "model/model_instance.h"
#include "tests/gpu_probe/probe.h"
#include "train/plug_ins.h"

namespace trainer::probe {
namespace {

struct Request {
  int64_t rows;
  int64_t prompt_tokens;
  int64_t new_tokens;
};

void measure(ModelInstance& model, Backend& backend, const Request& request) {
  Memory memory = Memory::on(backend);
  Generator generator(
      model.transformer_layers(),
      {.dtype = DType::kBf16, .rows = request.rows, .context = request.prompt_tokens + request.new_tokens}, backend,
      memory);
  generator.prepare();
  // They differ, since equal prompts are read only once.
  std::vector<int32_t> ids(request.rows * request.prompt_tokens);
  for (size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<int32_t>(random_bits(0, i) % model.transformer_layers().spec.vocab);
  std::vector<Generator::Prompt> prompts(request.rows);
  for (size_t row = 0; row < prompts.size(); ++row)
    prompts[row] = {std::span(ids).subspan(row * request.prompt_tokens, request.prompt_tokens), row};

  const auto seconds_for = [&](int64_t tokens) {
    const auto start = std::chrono::steady_clock::now();
    generator.generate(model.weights(), prompts, {.max_new_tokens = tokens});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  seconds_for(request.new_tokens);  // loads the kernels and plans the products
  const double prompt = seconds_for(1);
  const double token = (seconds_for(request.new_tokens) - prompt) / static_cast<double>(request.new_tokens - 1);
  print_line(fmt::format(R"({{"rows":{},"prompts_ms":{:.6g},"token_ms":{:.6g},"tokens_per_s":{:.6g}}})", request.rows,
                         1e3 * prompt, 1e3 * token, static_cast<double>(request.rows) / token));
}

}  // namespace

void measure_generating(Words words) {
  const Recipe recipe(load_config(words[3], {words.begin() + 4, words.end()}, kPlugIns), Task::kTrain);
  const std::unique_ptr<Backend> backend = open_gpu(0);
  Memory memory = Memory::on(*backend);
  ModelInstance model(recipe.model, {.dtype = DType::kBf16}, *backend, memory);
  model.load(std::bind_front(draw_initial_values, recipe.config.seed));
  for (const std::string& rows : split(words[2], ','))
    measure(model, *backend, {std::stoll(rows), std::stoll(words[0]), std::stoll(words[1])});
}

}  // namespace trainer::probe
