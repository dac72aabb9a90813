#pragma once

#include <cstdint>
#include <string>

namespace ballast {

// One worker of a GPU test, with no coordinator: it meets its peers through a file.
struct RankOptions {
  std::string scenario;
  bool gpu = true;
  std::string folder;
  int rank = 0;
  int size = 1;
};

// Trains, checks what the scenario is about, and returns a hash of the final state. Throws on
// failure.
uint64_t RunRank(const RankOptions& options);

}  // namespace ballast
