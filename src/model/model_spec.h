// What a model is, apart from its weights and from how it is run.
#pragma once

#include "kernels/backend.h"
#include "model/adapter_config.h"
#include "model/families/mlp_spec.h"
#include "model/parameters.h"
#include "model/transformer_spec.h"

namespace trainer {

struct ModelSpec {
  std::optional<TransformerSpec> transformer = {};  // it has one of these two
  std::optional<MlpSpec> mlp = {};
  std::optional<AdapterSpec> adapter = {};  // on the transformer

  int64_t layers() const { return transformer ? transformer->layers() : mlp->layers(); }
  // All of them but an adapter's, as a single rank would hold them.
  ParameterTable parameters() const;
  // Those of the adapter, if it has one.
  ParameterTable trained_parameters() const;
  // Those that one token meets: all but the experts that it does not choose.
  int64_t count_active_parameters() const;
  // Forward and backward. An example counts as a token.
  double flops_per_token(int64_t seq_len) const;
};

struct UnsupportedShape {
  std::string key;  // of a new model's config
  std::string why;
};

// What keeps a device's kernels from running the model, if anything does.
std::optional<UnsupportedShape> find_unsupported_shape(const TransformerSpec& model, const DeviceInfo& device);

}  // namespace trainer
