#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/interface/runtime.h"

namespace ballast {

// The store through which a generation's back ends meet, served by the coordinator, so that no
// worker opens a rendezvous port. Its waits end when the generation is cancelled, and not before.
// Each group of a generation needs a `prefix` of its own.
c10::intrusive_ptr<c10d::Store> NewRendezvousStore(std::shared_ptr<Rendezvous> rendezvous,
                                                   const std::string& prefix);

}  // namespace ballast
