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
  SampleStream(int64_t dataset_size, uint64_t seed, bool shuffle)
      : size_(dataset_size), seed_(seed), shuffle_(shuffle) {}

  Sample At(int64_t position) const;
  std::vector<Sample> Samples(Range positions) const;

 private:
  int64_t size_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace ballast
