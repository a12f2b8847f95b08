// A value for each parameter, in Hugging Face's arrangement: STEM.safetensors, or numbered shards and an index.
#pragma once

#include <functional>
#include <set>

#include "model/parameters.h"
#include "model/quantization/bitsandbytes.h"
#include "model/safetensors.h"

namespace trainer {

inline constexpr const char* kModelStem = "model";

// The name under which we write a parameter.
std::string saved_name(const Parameter& parameter);

class WeightReader {
 public:
  // Checks that the files hold each of the table's parameters in its shape, and nothing that the model would not use.
  WeightReader(const fs::path& folder, const std::string& stem, const ParameterTable& table);

  static bool exists(const fs::path& folder, const std::string& stem);

  // Elements `first` onwards of a parameter, as the table lays it out.
  void operator()(const Parameter& parameter, int64_t first, std::span<float> values) const;

 private:
  // Whether the parameter is a quantized matrix or its scales, and so has been read.
  bool read_quantized(const Parameter& parameter, int64_t first, std::span<float> values) const;

  std::map<std::string, SavedTensor> tensors_;  // by the parameters' names
  std::map<std::string, SavedNf4> quantized_;   // likewise
};

// Whether a model's files hold both tensors, with other values. transformers then leaves them untied. Files that cannot
// be read give false, and are refused when the weights are loaded.
bool has_own_head(const fs::path& folder, const std::string& embedding, const std::string& head);

// The tensors of a set of files, by name.
std::map<std::string, SavedTensor> list_tensors(const fs::path& folder, const std::string& stem);
// Whether it has an adapter, and no whole model.
bool holds_only_adapter(const fs::path& folder);
// The files that hold a model's or an adapter's weights, in the order of their names.
std::set<fs::path> list_weight_files(const fs::path& folder);

// Tells a model's folder from one with other settings or weights, without reading all of a large one.
std::string fingerprint_of_model(const fs::path& folder);
// The same for the weights alone, of a model or an adapter.
std::string fingerprint_of_weights(const fs::path& folder);

// One file of a set. How parameters are grouped follows from the model alone.
struct WeightFile {
  std::string name;
  std::vector<const Parameter*> parameters;

  int64_t elements() const;
};

// A checkpoint's file is written by one rank, so smaller files share the work of saving out more evenly.
inline constexpr int64_t kElementsPerFile = int64_t{1} << 28;

// A larger tensor than `most_elements` has a file of its own.
std::vector<WeightFile> plan_weight_files(const std::string& stem, const ParameterTable& table,
                                          int64_t most_elements = kElementsPerFile);
// The name and text of the index, which a set of several files needs.
std::pair<std::string, std::string> weight_index(const std::string& stem, const std::vector<WeightFile>& files,
                                                 std::string_view dtype = "F32");

// Writes the file to disk and returns its checksum. `values_of` is asked for one parameter after another.
std::string write_weight_file(const fs::path& folder, const WeightFile& file,
                              const std::function<std::span<const float>(const Parameter&)>& values_of);

}  // namespace trainer
