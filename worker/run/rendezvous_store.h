#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/membership/coordinator_client.h"

namespace ballast {

// The store through which a generation's back ends meet, served by the coordinator, so that no
// worker opens a rendezvous port. Its waits end when the generation is cancelled, and not
// before.
c10::intrusive_ptr<c10d::Store> NewRendezvousStore(const CoordinatorClient& coordinator,
                                                   const Membership& membership);

}  // namespace ballast
