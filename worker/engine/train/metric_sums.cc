#include "worker/engine/train/metric_sums.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace ballast {
namespace {

// Ballast's own metrics, and the first columns of their table.
constexpr auto kReservedNames = std::to_array<std::string_view>(
    {"", "loss", "lr", "grad_norm", "loss_scale", "step", "time", "workers"});

}  // namespace

void CheckMetricName(const std::string& name) {
  if (std::ranges::find(kReservedNames, name) == kReservedNames.end()) return;
  throw PermanentError("a metric cannot be named \"" + name +
                       "\", because Ballast records that one itself");
}

MetricSums& MetricSums::operator+=(const MetricSums& other) {
  weight += other.weight;
  for (const auto& [name, sum] : other.sums) sums[name] += sum;
  return *this;
}

Metrics MetricSums::Means() const {
  Metrics means;
  if (weight == 0) return means;
  for (const auto& [name, sum] : sums) means[name] = sum / weight;
  return means;
}

void MetricCollector::Add(int64_t index, const Loss& loss, int64_t samples) {
  const auto add = [&](const std::string& name, const at::Tensor& value) {
    if (!value.defined() || value.numel() != 1) {
      throw PermanentError("the loss must give one number for " +
                           (name.empty() ? "the weight" : name) + ": its sum over the micro-batch");
    }
    const at::Tensor copy = value.detach().to(at::kDouble, false, /*copy=*/true).reshape({1});
    if (!copy.is_cpu()) on_device_.push_back(copy);
    entries_.entries.push_back(
        {index, name, !copy.is_cpu(), copy.is_cpu() ? *copy.const_data_ptr<double>() : 0});
  };
  add("loss", loss.total);
  add("", loss.weight.defined() ? loss.weight : at::scalar_tensor(samples, at::kDouble));
  for (const auto& [name, value] : loss.metrics) {
    CheckMetricName(name);
    add(name, value);
  }
}

std::vector<MetricSums> MetricCollector::Read(Group& group) const {
  const at::Tensor host =
      on_device_.empty() ? at::empty({0}, at::kDouble) : group.ToHost(at::cat(on_device_));
  std::span values(host.const_data_ptr<double>(), on_device_.size());
  return entries_.Sum(values);
}

std::vector<MetricSums> MetricEntries::Sum(std::span<const double>& values) const {
  std::vector<MetricSums> sums(count);
  for (const Entry& entry : entries) {
    const double value =
        entry.on_device ? std::exchange(values, values.subspan(1)).front() : entry.value;
    MetricSums& total = sums[entry.index];
    (entry.name.empty() ? total.weight : total.sums[entry.name]) += value;
  }
  return sums;
}

}  // namespace ballast
