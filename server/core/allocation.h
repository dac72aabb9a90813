// Who should have which slot. It knows nothing of records or of how slots change hands.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <vector>

namespace ballast {

struct Tenant;

struct Berth {
  int node = 0;
  // A process is still on it, so its next owner must wait.
  bool occupied = false;
  Tenant* owner = nullptr;
};

// The slots of one kind that some jobs may use.
using Pool = std::vector<Berth*>;
using Pools = absl::InlinedVector<const Pool*, 2>;

// A cap on the slots that some tenants hold together, in whatever pools.
struct Quota {
  int limit = 0;
  // Kept by Allocate.
  std::vector<Berth*> held;
};

struct Tenant {
  int priority = 0;
  // Lower is earlier in the queue.
  int64_t ticket = 0;
  int min = 1;
  int max = 1;
  int replicas = 1;
  // It keeps what it has and gets nothing more, as while it backs off.
  bool frozen = false;
  // It takes slots from one of these only.
  Pools pools;
  // Oldest first. Allocate changes these, and their `owner`. One that is in no pool counts while
  // the tenant has it, and goes to nobody else.
  std::vector<Berth*> berths;
  Quota* quota = nullptr;
};

// By priority, and then by place in the queue.
bool Outranks(const Tenant* a, const Tenant* b);

// From the highest priority down, gives each job its minimum, all or nothing and in queue order,
// and then grows the smallest job first.
//
// A minimum is taken from free slots, then from slots that buy their job no speed, then from what
// jobs of no higher priority have above their own minimum, and last by evicting jobs that rank
// lower. A later job may so start in slots that an earlier one cannot use yet, and never delays it.
//
// Room in a quota is taken from the tenants that share it by the same rules, and only for a move
// that the pool can supply too. A quota that is exceeded is first met by shrinking, then evicting.
//
// Every move is to a job that ranks higher, has fewer slots or gains speed where the other loses
// none, so a second pass changes nothing.
void Allocate(std::vector<Tenant*> tenants);

}  // namespace ballast
