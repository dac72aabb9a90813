// Adding up losses and metrics in an order that does not follow the workers.
#pragma once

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

// Collects losses on the device, and reads them all in one copy.
class MetricCollector {
 public:
  explicit MetricCollector(int64_t count) : count_(count) {}

  // Throws PermanentError unless the loss is made of scalars.
  void Add(int64_t index, const Loss& loss, int64_t samples);

  std::vector<MetricSums> Read(Group& group) const;

 private:
  struct Entry {
    int64_t index;
    std::string name;  // Empty for the weight.
    at::Tensor value;
  };

  int64_t count_;
  std::vector<Entry> entries_;
};

}  // namespace ballast
