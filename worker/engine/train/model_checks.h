// Refusing models whose result would follow the workers.
#pragma once

#include <vector>

#include "worker/engine/device/staging.h"
#include "worker/engine/parallel/replicas.h"

namespace ballast {

// Replicas share their parameters' storage, so one that changed a parameter in its forward pass
// would change it for those on its own worker only.
class ParameterWatch {
 public:
  // Version counters cost nothing but miss writes through `.data`. With `staging`, bytes are
  // compared too.
  ParameterWatch(Replicas& replicas, Staging* staging);

  // Throws PermanentError, naming a parameter that has changed since the constructor.
  void Check() const;

 private:
  std::vector<uint64_t> Fingerprints() const;

  Replicas& replicas_;
  Staging* staging_;
  std::vector<uint64_t> before_;
};

}  // namespace ballast
