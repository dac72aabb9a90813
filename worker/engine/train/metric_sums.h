// Adding up losses and metrics in an order that does not follow the workers.
#pragma once

#include <span>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/interface/progress.h"
#include "worker/task.h"

namespace ballast {

// The sums over some micro-batches, on the host. The loss is the sum named "loss".
struct MetricSums {
  double weight = 0;
  Metrics sums;

  MetricSums& operator+=(const MetricSums& other);

  // Each sum over the weight. Empty if the weight is 0.
  Metrics Means() const;

  template <typename Io>
  void Fields(Io& io) {
    io(weight, sums);
  }
};

// Throws PermanentError for a name that is one of Ballast's own.
void CheckMetricName(const std::string& name);

// Losses and metrics, of which those on the device are not yet known.
struct MetricEntries {
  struct Entry {
    int64_t index = 0;
    std::string name;  // Empty for the weight.
    bool on_device = false;
    double value = 0;

    template <typename Io>
    void Fields(Io& io) {
      io(index, name, on_device, value);
    }
  };

  // By index. Takes the device's values off the front of `values`.
  std::vector<MetricSums> Sum(std::span<const double>& values) const;

  int64_t count = 0;
  std::vector<Entry> entries;

  template <typename Io>
  void Fields(Io& io) {
    io(count, entries);
  }
};

// Collects losses on the device, so that they can all be read in one copy.
class MetricCollector {
 public:
  explicit MetricCollector(int64_t count) : entries_{.count = count} {}

  // Throws PermanentError unless the loss is made of scalars.
  void Add(int64_t index, const Loss& loss, int64_t samples);

  const MetricEntries& entries() const { return entries_; }
  // Float64 vectors of one value each.
  const std::vector<at::Tensor>& on_device() const { return on_device_; }

  std::vector<MetricSums> Read(Group& group) const;

 private:
  MetricEntries entries_;
  std::vector<at::Tensor> on_device_;
};

}  // namespace ballast
