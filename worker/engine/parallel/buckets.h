// How a call's gradients are laid out in the buffers that travel.
#pragma once

#include <vector>

#include "common/range.h"
#include "worker/engine/sharding/placement.h"
#include "worker/engine/tensors.h"

namespace ballast {

struct Buckets {
  struct Bucket {
    std::vector<int> parameters;
    int64_t size = 0;
    // By worker, the parts of the sum that it gets. Empty if all get the whole.
    std::vector<std::vector<Range>> deliveries;
    // No worker of the group holds its parameters, so it is summed for their norms only.
    bool is_unheld = false;
  };

  // In elements.
  struct Place {
    // -1 for a parameter that is not planned.
    int bucket = -1;
    int64_t offset = 0;
    // In what this worker gets of the sum. -1 if it does not get it.
    int64_t delivered_offset = -1;
    // The worker that reports its gradient's norm.
    int measurer = 0;
  };

  struct Options {
    int workers = 1;
    int rank = 0;
    // Kernels choose their order of summation by a pointer's alignment. So each gradient is aligned
    // as a tensor of its own would be, whichever others are beside it.
    bool aligned = true;
    // Empty, unless each sum is to go to its parameter's holders only. One with none goes to some
    // worker, for its norm.
    Holders holders;
  };

  // Backward reaches the last parameters first, so they are in the first bucket.
  static Buckets Cut(const NamedTensors& parameters, const std::vector<int>& planned,
                     const Options& options);

  std::vector<Bucket> list;
  // By parameter.
  std::vector<Place> places;
};

}  // namespace ballast
