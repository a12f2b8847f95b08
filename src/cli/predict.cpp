#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/local_model.h"
#include "cli/terminal_text.h"
#include "config/config.h"
#include "config/hub_files.h"
#include "config/manifest.h"
#include "data/tabular/examples.h"
#include "data/tabular/labels.h"
#include "data/tabular/predictions.h"
#include "train/plug_ins.h"

namespace trainer {
namespace {

constexpr int64_t kExamplesInPass = 256;

struct Reading {
  DataOptions data;
  Likelihood likelihood;
};

// --set takes the keys of a config, so that the readers' advice holds here too. A model from before config.json said
// how it was trained has that in its run.json.
Reading read_options(const PredictArguments& arguments, const fs::path& folder, ExampleSchema& schema) {
  Json given = {{"data", {{"eval", Json::array()}}}, {"objective", Json::object()}};
  for (const std::string& path : arguments.data) given["data"]["eval"].push_back(locate_data(path));
  if (const auto run = schema.objective.empty() ? Manifest::read(checkpoint_of(folder)) : std::nullopt) {
    schema.objective = run->identity->at("objective").at("type");
    schema.is_autoencoder = run->identity->at("data").value("autoencode", false);
  }
  if (!schema.objective.empty()) given["objective"]["type"] = schema.objective;
  for (const std::string& assignment : arguments.overrides) apply_override(given, assignment);
  if (!given["objective"].contains("type"))
    throw InputError("{} does not say what its outputs are; add --set objective.type=TYPE", folder.string());

  ConfigReader reader(given);
  Section root = reader.root();
  Reading reading{read_data_options(root.section("data"), SampleKind::kExamples),
                  kPlugIns.read_objective(root.section("objective"), /*for_mlp=*/true).likelihood};
  reader.finish();
  schema.is_autoencoder |= reading.data.examples.autoencode;
  return reading;
}

class Predictor {
 public:
  Predictor(const MlpSpec& mlp, const fs::path& folder, const std::string& device)
      : spec_{.mlp = mlp},
        backend_(open_device(device)),
        memory_(Memory::on(*backend_)),
        model_(spec_, {.rows = kExamplesInPass, .seq_len = 1}, *backend_, memory_),
        inputs_(memory_.take(Use::kInput, DType::kF32, kExamplesInPass, padded(mlp.widths.front()))),
        inputs_on_host_(on_host(mlp.widths.front())),
        outputs_on_host_(on_host(mlp.widths.back())) {
    load_finite_weights(model_, WeightReader(folder, kModelStem, spec_.parameters()), folder);
    model_.passes().prepare();
  }

  // Of at most kExamplesInPass examples. They last until the next call.
  std::vector<std::span<const float>> outputs_of(const Batch& batch) {
    float* const staged = inputs_on_host_.data<float>();
    std::fill_n(staged, inputs_on_host_.size(), 0.0F);
    for (int64_t i = 0; i < batch.size(); ++i) std::ranges::copy(batch.features(i), staged + i * inputs_.cols);
    backend_->copy(inputs_, inputs_on_host_);
    const auto fetch = [&](const Outputs& outputs, const LossSettings& /*settings*/) {
      backend_->copy(outputs_on_host_, outputs.values);
    };
    // Always a whole pass, so that an example's bits do not follow the length of its file.
    model_.passes().evaluate({model_.weights(), fetch}, {.features = inputs_});
    backend_->synchronize();
    std::vector<std::span<const float>> outputs(batch.size());
    for (int64_t i = 0; i < batch.size(); ++i)
      outputs[i] = std::span(outputs_on_host_.data<float>() + i * outputs_on_host_.cols, spec_.mlp->widths.back());
    return outputs;
  }

 private:
  static int64_t padded(int64_t width) { return round_up(width, MlpSpec::kWidthMultiple); }
  Tensor on_host(int64_t width) {
    return memory_.take_host(Use::kInput, DType::kF32, kExamplesInPass * padded(width))
        .matrix(kExamplesInPass, padded(width));
  }

  ModelSpec spec_;
  std::unique_ptr<Backend> backend_;
  Memory memory_;
  ModelInstance model_;
  Tensor inputs_, inputs_on_host_, outputs_on_host_;
};

}  // namespace

void predict_command(const PredictArguments& arguments) {
  const fs::path folder = find_local_model(arguments.model);
  const std::optional<MlpSpec> mlp = MlpSpec::load(folder);
  if (!mlp) throw InputError("{} is no MLP; trainer sample gives a language model's answers", arguments.model);
  verify_weights(folder);
  const std::optional<ExampleSchema> of_model = ExampleSchema::of_model(folder);
  ExampleSchema schema = of_model.value_or(ExampleSchema{});
  const auto [data, likelihood] = read_options(arguments, folder, schema);
  if (schema.classes.empty()) schema.classes = data.examples.classes;
  const ExampleShape shape{mlp->widths.front(), mlp->widths.back()};

  const LabelCoding checks_classes(shape.outputs, /*label_is_class=*/true, schema.classes);
  if (schema.is_autoencoder && shape.inputs != shape.outputs)
    throw InputError("data.autoencode: the model's outputs are not as many as its inputs");

  std::vector<std::string> notes;
  const Dataset examples = open_inputs(data, shape, of_model, notes);
  std::ranges::for_each(notes, note);
  Predictor predictor(*mlp, folder, arguments.device);
  const PredictionTable table(schema, likelihood, shape.outputs);
  std::string text = table.header();
  Batch batch;
  for (int64_t next = 0; next < examples.size(); batch.clear()) {
    int64_t number = next;
    while (next < examples.size() && batch.size() < kExamplesInPass) examples.append(next++, batch);
    for (const std::span<const float> outputs : predictor.outputs_of(batch)) {
      ++number;
      if (!std::ranges::all_of(outputs, [](float value) { return std::isfinite(value); }))
        throw Error("the outputs for example {} are not finite, so its inputs are too large", number);
      text += table.row(outputs);
    }
    show(std::exchange(text, {}));
  }
}

}  // namespace trainer
