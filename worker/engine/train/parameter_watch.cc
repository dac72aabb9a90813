#include "worker/engine/train/parameter_watch.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/device/bytes.h"
#include "worker/interface/errors.h"

namespace ballast {

namespace {

// As Device::Hash needs it.
at::Tensor Plain(const at::Tensor& tensor, const Device& device) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  return dense.is_cpu() || dense.device() == device.id() ? dense : dense.to(device.id());
}

// The halves of the hashes' sum, each of which a float64 holds exactly.
at::Tensor SumAsValues(const at::Tensor& hashes) {
  return hashes.sum(0, /*keepdim=*/true).view(at::kInt).to(at::kDouble);
}

}  // namespace

void ParameterWatch::Reading::AddDevicePart(std::span<const double>& values) {
  const auto take = [&]() -> uint64_t {
    return static_cast<uint32_t>(static_cast<int32_t>(std::exchange(values, values.subspan(1))[0]));
  };
  const auto take_sum = [&] {
    const uint64_t low = take();
    return low + (take() << 32);
  };
  if (has_buffers_on_device) buffers += take_sum();
  if (count_on_device == 0) return;
  if (const auto same = static_cast<int64_t>(take()); same < count_on_device)
    changed_on_device = same;
  fingerprint += take_sum();
}

ParameterWatch::ParameterWatch(const Device& device, const Model& model,
                               std::span<const Model> models)
    : device_(device), parameters_(model.parameters), models_(models) {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    (parameters_[i].tensor.is_cpu() ? on_host_ : on_device_).push_back(i);
  }
  before_ = Read();

  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> on_host;
  std::vector<at::Tensor> on_device;
  for (const auto& [name, tensor] : model.buffers) {
    if (tensor.layout() != at::kStrided) continue;
    (tensor.is_cpu() ? on_host : on_device).push_back(Plain(tensor, device));
  }
  for (const uint64_t hash : HashOnHost(on_host)) host_buffers_ += hash;
  if (!on_device.empty()) device_buffers_ = device.Hash(on_device);
}

ParameterWatch::Hashes ParameterWatch::Read() const {
  const at::NoGradGuard no_grad;
  const auto pick = [this](const std::vector<size_t>& indices) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(indices.size());
    for (const size_t i : indices) tensors.push_back(Plain(parameters_[i].tensor, device_));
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
  Reading reading{.fingerprint = now.host_sum,
                  .buffers = host_buffers_,
                  .kernels = kernels,
                  .count_on_device = std::ssize(on_device_),
                  .has_buffers_on_device = device_buffers_.defined()};
  const auto changed = std::ranges::mismatch(now.identities, before_.identities).in1;
  if (changed != now.identities.end()) reading.changed = changed - now.identities.begin();
  if (device_buffers_.defined()) values.push_back(SumAsValues(device_buffers_));
  if (on_device_.empty()) return reading;
  // How many are as they were, up to the first that is not.
  values.push_back(
      now.on_device.eq(before_.on_device).cumprod(0).sum(0, /*keepdim=*/true, at::kDouble));
  values.push_back(SumAsValues(now.on_device));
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
  if (readings[0].kernels != 0 && all_have(&Reading::kernels) &&
      !(all_have(&Reading::fingerprint) && all_have(&Reading::buffers)) &&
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
