// How the workers of a new generation get back in step.
//
// A step is a row of calls, with a boundary between steps. After a loss the survivors may be one
// call apart, and those ahead may have made an update since. State can be copied and saved only at
// a boundary, because only there is the loop's own place known. So, call by call:
//
//   - Those furthest behind make their call among themselves, which gives the same bits.
//   - Once all are level they go on together. If a new worker or a save is waiting, they first
//     finish the step without it.
//
// Sharded state cannot be copied from one that is ahead, so there those behind always catch up.
#pragma once

#include <compare>
#include <cstdint>
#include <utility>
#include <vector>

namespace ballast {

inline constexpr int kBoundary = -1;

struct Position {
  // Counts steps, and the evaluations between them.
  int64_t stage = 0;
  // The call that the worker is in, or the boundary before that stage.
  int call = kBoundary;

  auto operator<=>(const Position&) const = default;
};

// What a worker's tensors hold.
enum class Holding : uint8_t {
  kNothing,  // A restore, a copy or an update was cut short.
  kInitialState,
  kJobState,
};

// Where a worker says that it stands. Without the job's state, it is at a boundary.
struct Claim {
  Holding holding = Holding::kInitialState;
  Position position;
  int64_t dataset_size = 0;
  // Of the state before the first step.
  uint64_t shape = 0;
  // See Shards::active, and ModelState::holds_all.
  bool sharded = false;
  bool holds_all = true;

  // Orders what the workers hold.
  auto Version() const {
    return std::pair(holding, holding == Holding::kJobState ? position : Position());
  }
};

// Whether those that hold the job's state have sharded it.
bool IsSharded(const std::vector<Claim>& claims);

// The ranks that must pass their call or boundary by themselves, before all claim again. Empty if
// all can go on together, once any state has been copied. `needs_boundary` if the generation
// is to save, or to hand over shards.
std::vector<int> WhoGoesAhead(const std::vector<Claim>& claims, bool needs_boundary);

}  // namespace ballast
