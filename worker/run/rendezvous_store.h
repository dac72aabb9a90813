#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/membership/link.h"

namespace ballast {

// The store through which a generation's back ends meet, served by the coordinator, so that no
// worker opens a rendezvous port. Its waits end when the generation's alarm is raised, and not
// before.
c10::intrusive_ptr<c10d::Store> NewRendezvousStore(const Link& link, const Membership& membership);

}  // namespace ballast
