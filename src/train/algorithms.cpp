#include "train/algorithms.h"

#include <set>

namespace trainer {

struct AlgorithmType {
  std::string_view name;
  AlgorithmMaker (*read)(Section&);
};

constexpr AlgorithmType kAlgorithms[] = {
    {"seq_length_warmup", read_algorithm<class SeqLengthWarmup>},
    {"label_smoothing", read_algorithm<class LabelSmoothing>},
    {"z_loss", read_algorithm<class ZLoss>},
    {"layer_freezing", read_algorithm<class LayerFreezing>},
    {"swa", read_algorithm<class Swa>},
    {"early_stopping", read_algorithm<class EarlyStopping>},
    {"mixup", read_algorithm<class Mixup>},
};

std::vector<AlgorithmMaker> read_algorithms(std::vector<Section> entries) {
  std::vector<AlgorithmMaker> makers;
  std::set<std::string_view> seen;
  for (Section& entry : entries) {
    const AlgorithmType& type = entry.type(kAlgorithms, "", "Which algorithm.");
    // Two of a type would share their entries in the notebook.
    if (entry.has("type") && !seen.insert(type.name).second) entry.refuse("type", "it is in the list already");
    makers.push_back(type.read(entry));
  }
  return makers;
}

}  // namespace trainer
