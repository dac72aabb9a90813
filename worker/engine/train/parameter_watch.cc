#include "worker/engine/train/parameter_watch.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "worker/engine/device/fingerprint.h"
#include "worker/engine/device/staging.h"
#include "worker/interface/runtime.h"

namespace ballast {
namespace {

uint64_t HashInPlace(const at::Tensor& dense) {
  return runtime::Hash({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

// It takes none of the device's memory, or a resumed job's first step would set a new peak.
uint64_t HashOnHost(const at::Tensor& tensor) {
  const int64_t total = tensor.numel() * tensor.element_size();
  uint64_t hash = 0;
  for (int64_t start = 0; start < total; start += Staging::kBytes) {
    const at::Tensor bytes = at::empty({std::min(Staging::kBytes, total - start)}, at::kByte);
    CopyOut(tensor, start, bytes);
    hash = c10::hash_combine(hash, HashInPlace(bytes));
  }
  return hash;
}

bool HasNorm(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.is_floating_point() && tensor.element_size() > 1;
}

}  // namespace

ParameterWatch::ParameterWatch(const NamedTensors& parameters, std::span<const Model> models,
                               bool thorough)
    : parameters_(parameters), models_(models), thorough_(thorough) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].tensor.is_cpu() && HasNorm(parameters[i].tensor)) by_norm_.push_back(i);
  }
  before_ = Read();
}

ParameterWatch::Reading ParameterWatch::Read() const {
  const at::NoGradGuard no_grad;
  Reading reading;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& value = parameters_[i].tensor;
    uint64_t checksum = 0;
    if (value.is_cpu()) {
      checksum = HashInPlace(value);
    } else if (thorough_) {
      checksum = HashOnHost(value);
    } else if (!HasNorm(value)) {
      checksum = Fingerprint(value);
    }
    for (const Model& model : models_) {
      const at::Tensor& own = model.parameters[i].tensor;
      checksum += own._version() + reinterpret_cast<uintptr_t>(own.const_data_ptr());
    }
    reading.checksums.push_back(checksum);
  }
  if (by_norm_.empty()) return reading;
  // One fused kernel, where a checksum of each tensor would hold up the host.
  std::vector<at::Tensor> tensors;
  tensors.reserve(by_norm_.size());
  for (const size_t i : by_norm_) tensors.push_back(parameters_[i].tensor);
  reading.norms = at::stack(at::_foreach_norm(tensors, 1, at::kDouble));
  return reading;
}

void ParameterWatch::Check() const {
  if (const std::optional<at::Tensor> value = Begin()) Finish(value->cpu().item<double>());
}

// The value is the place in `by_norm_` of the first that has moved, or their number.
std::optional<at::Tensor> ParameterWatch::Begin() const {
  const Reading now = Read();
  const auto changed = std::ranges::mismatch(now.checksums, before_.checksums).in1;
  if (changed != now.checksums.end()) Refuse(changed - now.checksums.begin());
  if (by_norm_.empty()) return std::nullopt;
  const at::Tensor same = now.norms.view(at::kLong).eq(before_.norms.view(at::kLong));
  return same.cumprod(0).sum(0, /*keepdim=*/true, at::kDouble);
}

void ParameterWatch::Finish(double value) const {
  const auto place = static_cast<size_t>(value);
  if (place < by_norm_.size()) Refuse(by_norm_[place]);
}

void ParameterWatch::Refuse(size_t parameter) const {
  throw PermanentError(
      "the forward pass changes the parameter " + parameters_[parameter].name +
      ", so the result would depend on the number of workers. Make the change where it runs alike "
      "on every worker: in the loop, before or after `step.backward`, or in fit's `on_step`. Or "
      "change a copy, or make it a buffer, which takes replica 0's value");
}

}  // namespace ballast
