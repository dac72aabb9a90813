#pragma once

#include <cstdint>
#include <vector>

#include "common/range.h"
#include "worker/task.h"

namespace ballast {

// The order in which a job sees its data: one permutation per epoch, end to end. Any position can
// be computed by itself, in constant time and memory.
class SampleStream {
 public:
  // An epoch takes the first `epoch_samples` of its permutation, or with 0 all of it.
  SampleStream(int64_t dataset_size, uint64_t seed, bool shuffle, int64_t epoch_samples = 0)
      : size_(dataset_size),
        epoch_samples_(epoch_samples > 0 ? epoch_samples : dataset_size),
        seed_(seed),
        shuffle_(shuffle) {}

  Sample At(int64_t position) const;
  std::vector<Sample> Samples(Range positions) const;

 private:
  int64_t size_;
  int64_t epoch_samples_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace ballast
