#pragma once

#include <functional>

#include "worker/engine/device/group.h"
#include "worker/engine/state/model_state.h"

namespace ballast {

// With kCommon, the shards are left out. See ModelState.
enum class CopyScope : uint8_t { kAll, kCommon };

// Copies the state from worker `source` to the workers that `receive`, in place and through a small
// buffer. Every worker of the group must call it. A receiver holds no valid state until it returns,
// which it does only once its bytes hash as the source's do. `on_progress` is called for each
// piece.
void CopyState(Group& group, int source, bool receive, CopyScope scope, ModelState& state,
               const std::function<void()>& on_progress);

// A hash of the state's names, dtypes and shapes. Workers that differ in it cannot copy or train
// together.
uint64_t ShapeOf(const ModelState& state);

}  // namespace ballast
