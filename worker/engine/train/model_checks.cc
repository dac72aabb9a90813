#include "worker/engine/train/model_checks.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/device/fingerprint.h"
#include "worker/interface/runtime.h"

namespace ballast {
namespace {

bool HasNorm(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.is_floating_point() && tensor.element_size() > 1;
}

}  // namespace

ParameterWatch::ParameterWatch(const NamedTensors& names, const std::vector<at::Tensor>& values,
                               std::span<const Replica> replicas, bool thorough)
    : names_(names), values_(values), replicas_(replicas), thorough_(thorough) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_cpu() && HasNorm(values[i])) by_norm_.push_back(i);
  }
  before_ = Read();
}

ParameterWatch::Reading ParameterWatch::Read() const {
  Reading reading;
  for (size_t i = 0; i < values_.size(); ++i) {
    const at::Tensor& value = values_[i];
    uint64_t checksum = 0;
    if (value.is_cpu()) {
      checksum = runtime::Hash({static_cast<const char*>(value.const_data_ptr()), value.nbytes()});
    } else if (thorough_ || !HasNorm(value)) {
      checksum = Fingerprint(value);
    }
    for (const Replica& replica : replicas_) {
      const at::Tensor& own = replica.parameters[i];
      checksum += own._version() + reinterpret_cast<uintptr_t>(own.const_data_ptr());
    }
    reading.checksums.push_back(checksum);
  }
  if (by_norm_.empty()) return reading;
  // One fused kernel, where a checksum of each tensor would hold up the host.
  std::vector<at::Tensor> tensors;
  tensors.reserve(by_norm_.size());
  for (const size_t i : by_norm_) tensors.push_back(values_[i]);
  reading.norms = at::stack(at::_foreach_norm(tensors, 1, at::kDouble));
  return reading;
}

void ParameterWatch::Check() const {
  Reading now = Read();
  if (!by_norm_.empty()) {
    const at::Tensor moved = now.norms.view(at::kLong).ne(before_.norms.view(at::kLong)).cpu();
    for (size_t i = 0; i < by_norm_.size(); ++i) {
      if (moved.const_data_ptr<bool>()[i])
        now.checksums[by_norm_[i]] = ~before_.checksums[by_norm_[i]];
    }
  }
  const auto changed = std::ranges::mismatch(now.checksums, before_.checksums).in1;
  if (changed == now.checksums.end()) return;
  throw PermanentError(
      "the forward pass changes the parameter " + names_[changed - now.checksums.begin()].name +
      ", as Embedding does with max_norm, so the result would depend on the number "
      "of workers. Change a copy, make it a buffer, or change it in `on_step`");
}

}  // namespace ballast
