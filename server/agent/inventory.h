#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "ballast/v1/node.pb.h"
#include "common/spawn.h"

namespace ballast {

// The slots of this machine. Thread-safe.
class Inventory {
 public:
  // Without a count, there is one CPU slot per core.
  static absl::StatusOr<std::unique_ptr<Inventory>> Discover(std::optional<int> cpu_slots);

  // Adds the slots, as they are now, to `node`.
  void Describe(v1::Node& node) const;

  // What a worker must have in its environment to run on the slot.
  Environment EnvironmentFor(const std::string& slot) const;

 private:
  int cpu_slots_ = 0;
};

}  // namespace ballast
