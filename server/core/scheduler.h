#pragma once

#include "server/core/draft.h"

namespace ballast {

// One scheduling pass. Works out who should have each slot (see allocation.h), asks the workers on
// slots that change hands to leave, places workers on the slots that are already free, and says why
// each job that has too few is waiting. A later pass fills the slots that are still being freed.
void Schedule(Draft& draft);

}  // namespace ballast
