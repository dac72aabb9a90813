// A user's loop can differ between workers. So that this is named, and is no hang or crash in a
// collective, the workers begin each call and each boundary by saying where they are.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/interface/checkpoints.h"

namespace ballast {

struct CallHeader {
  enum class Kind : uint8_t { kBoundary, kBackward, kPredict, kRead, kBroadcast, kExchange };

  Kind kind = Kind::kBoundary;
  // Completed steps, and the calls made since.
  int64_t step = 0;
  int calls = 0;
  // See SignatureOf.
  uint64_t signature = 0;
  // For a prediction, its samples. For an exchange between shards' holders, what it is about.
  int64_t samples = 0;

  // At a boundary, a hash of the names that the step has logged.
  uint64_t metric_names = 0;
  bool metric_names_differ = false;

  // At a boundary. Each comes back true if any worker's was.
  Votes votes;
  bool stop = false;
  bool evaluated = false;
};

// A collective. Throws PermanentError unless all are at the same place. The group is a whole
// generation.
CallHeader ExchangeHeaders(const CallHeader& mine, Group& group);

// The same, but it waits and throws only when the group's next collective is about to be issued.
// `ranks` are its workers' in the generation.
void CheckHeaderSoon(const CallHeader& mine, Group& group, const std::vector<int>& ranks);

}  // namespace ballast
