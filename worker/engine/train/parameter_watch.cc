#include "worker/engine/train/parameter_watch.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/device/bytes.h"
#include "worker/interface/errors.h"

namespace ballast {

void ParameterWatch::Reading::AddDevicePart(std::span<const double>& values) {
  if (count_on_device == 0) return;
  const auto half = [&](int index) {
    return static_cast<uint32_t>(static_cast<int32_t>(values[index]));
  };
  if (half(0) < count_on_device) changed_on_device = half(0);
  fingerprint += half(1) + (uint64_t{half(2)} << 32);
  values = values.subspan(3);
}

ParameterWatch::ParameterWatch(const Device& device, const NamedTensors& parameters,
                               std::span<const Model> models)
    : device_(device), parameters_(parameters), models_(models) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    (parameters[i].tensor.is_cpu() ? on_host_ : on_device_).push_back(i);
  }
  before_ = Read();
}

ParameterWatch::Hashes ParameterWatch::Read() const {
  const at::NoGradGuard no_grad;
  const auto pick = [this](const std::vector<size_t>& indices) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(indices.size());
    for (const size_t i : indices) {
      const at::Tensor& tensor = parameters_[i].tensor;
      tensors.push_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    }
    return tensors;
  };
  Hashes hashes{.identities = std::vector<uint64_t>(parameters_.size())};
  for (size_t i = 0; const uint64_t hash : HashOnHost(pick(on_host_))) {
    hashes.identities[on_host_[i++]] = hash;
    hashes.host_sum += hash;
  }
  for (const Model& model : models_) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const at::Tensor& own = model.parameters[i].tensor;
      hashes.identities[i] += own._version() + reinterpret_cast<uintptr_t>(own.const_data_ptr());
    }
  }
  if (!on_device_.empty()) hashes.on_device = device_.Hash(pick(on_device_));
  return hashes;
}

ParameterWatch::Reading ParameterWatch::End(uint64_t kernels,
                                            std::vector<at::Tensor>& values) const {
  const Hashes now = Read();
  Reading reading{
      .fingerprint = now.host_sum, .kernels = kernels, .count_on_device = std::ssize(on_device_)};
  const auto changed = std::ranges::mismatch(now.identities, before_.identities).in1;
  if (changed != now.identities.end()) reading.changed = changed - now.identities.begin();
  if (on_device_.empty()) return reading;
  // How many are as they were, up to the first that is not. Then the halves of the sum.
  values.push_back(
      now.on_device.eq(before_.on_device).cumprod(0).sum(0, /*keepdim=*/true, at::kDouble));
  values.push_back(now.on_device.sum(0, /*keepdim=*/true).view(at::kInt).to(at::kDouble));
  return reading;
}

void ParameterWatch::Judge(const std::vector<Reading>& readings) const {
  const auto has_changed = [](const Reading& each) {
    return each.changed != kNone || each.changed_on_device != kNone;
  };
  const auto all_have = [&](uint64_t Reading::* field) {
    return std::ranges::count(readings, readings[0].*field, field) == std::ssize(readings);
  };
  // A change on some workers only may be a flipped bit.
  if (readings[0].kernels != 0 && all_have(&Reading::kernels) && !all_have(&Reading::fingerprint) &&
      !std::ranges::all_of(readings, has_changed)) {
    throw ParametersDiffer();
  }
  const auto first = std::ranges::find_if(readings, has_changed);
  if (first == readings.end()) return;
  const size_t parameter =
      first->changed != kNone ? first->changed : on_device_.at(first->changed_on_device);
  throw PermanentError(
      "the forward pass changes the parameter " + parameters_.at(parameter).name +
      ", so the result would depend on the number of workers. Make the change where it runs alike "
      "on every worker: in the loop, before or after `step.backward`, or in fit's `on_step`. Or "
      "change a copy, or make it a buffer, which takes replica 0's value");
}

void ParameterWatch::Compare(uint64_t kernels, Group& group) const {
  std::vector<at::Tensor> on_device;
  Reading mine = End(kernels, on_device);
  if (!on_device.empty()) {
    const at::Tensor host = group.ToHost(at::cat(on_device));
    std::span<const double> values(host.const_data_ptr<double>(), host.numel());
    mine.AddDevicePart(values);
  }
  Judge(DecodeEach<Reading>(group.GatherEqual(Encode(mine))()));
}

}  // namespace ballast
