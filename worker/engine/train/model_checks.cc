#include "worker/engine/train/model_checks.h"

#include <algorithm>

namespace ballast {

ParameterWatch::ParameterWatch(Replicas& replicas, Staging* staging)
    : replicas_(replicas), staging_(staging), before_(Fingerprints()) {}

std::vector<uint64_t> ParameterWatch::Fingerprints() const {
  std::vector<uint64_t> fingerprints;
  for (const NamedTensor& parameter : replicas_.parameters()) {
    uint64_t fingerprint = staging_ != nullptr ? staging_->Hash(parameter.tensor) : 0;
    for (const Replica& replica : replicas_.hosted()) {
      const at::Tensor& own = replica.parameters[fingerprints.size()];
      fingerprint += own._version() + reinterpret_cast<uintptr_t>(own.const_data_ptr());
    }
    fingerprints.push_back(fingerprint);
  }
  return fingerprints;
}

void ParameterWatch::Check() const {
  const std::vector<uint64_t> now = Fingerprints();
  const auto changed = std::ranges::mismatch(now, before_).in1;
  if (changed == now.end()) return;
  throw PermanentError(
      "the forward pass changes the parameter " +
      replicas_.parameters()[changed - now.begin()].name +
      ", as Embedding does with max_norm, so the result would depend on the number "
      "of workers. Change a copy, or make it a buffer");
}

}  // namespace ballast
