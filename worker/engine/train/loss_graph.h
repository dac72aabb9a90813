#pragma once

#include "worker/engine/tensors.h"

namespace ballast {

// Looks at what a pass's loss was computed from. Make it on the pass's thread, before the pass.
class LossGraph {
 public:
  LossGraph();

  // Returns how many trainable leaves it has that are not among `parameters`. Throws PermanentError
  // if a part of it was made elsewhere: backward frees that part, and other replicas need it too.
  int CountOtherLeaves(const at::Tensor& loss, const NamedTensors& parameters) const;

 private:
  uint64_t first_node_;
};

}  // namespace ballast
