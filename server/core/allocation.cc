#include "server/core/allocation.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "server/core/job.h"

namespace ballast {
namespace {

using Berths = std::vector<Berth*>;

constexpr int kMostRounds = 16;

int Size(const Tenant& tenant) { return static_cast<int>(tenant.berths.size()); }

// Whether the last of `count` workers buys the tenant no speed.
bool IsIdle(const Tenant& tenant, int count) {
  return count > 1 && NextFasterCount(tenant.replicas, count - 1) > count;
}

// Moves the berth to the tenant, or with null frees it.
void Assign(Berth* berth, Tenant* tenant) {
  if (Tenant* former = std::exchange(berth->owner, tenant)) {
    std::erase(former->berths, berth);
    if (former->quota != nullptr) std::erase(former->quota->held, berth);
  }
  if (tenant == nullptr) return;
  tenant->berths.push_back(berth);
  if (tenant->quota != nullptr) tenant->quota->held.push_back(berth);
}

void Shrink(Tenant& tenant, int size) {
  while (Size(tenant) > size) Assign(tenant.berths.back(), nullptr);
}

// The search for `need` more slots for one tenant in one pool. Nothing changes until Vacate or
// Commit.
class Search {
 public:
  Search(Tenant& taker, const Pool& pool, int need) : taker_(taker), pool_(pool), need_(need) {}

  bool done() const { return std::ssize(found_) >= need_; }

  // Prefers the nodes that the tenant is on, then the fullest node that has room for all it may
  // want, then the emptiest, so that it spans few nodes.
  void TakeFree() {
    std::set<int> home;
    for (const Berth* berth : taker_.berths) home.insert(berth->node);
    for (const bool occupied : {false, true}) {
      std::map<int, Berths> by_node;
      for (Berth* berth : pool_) {
        if (berth->owner == nullptr && berth->occupied == occupied)
          by_node[berth->node].push_back(berth);
      }
      while (!done() && !by_node.empty()) {
        const auto best = std::ranges::min_element(by_node, {}, [&](const auto& entry) {
          const auto room = std::ssize(entry.second);
          const bool fits = room >= taker_.max - Size(taker_) - std::ssize(found_);
          return std::tuple(!home.contains(entry.first), !fits, fits ? room : -room);
        });
        found_.insert(found_.end(), best->second.begin(), best->second.end());
        by_node.erase(best);
      }
    }
    if (done()) found_.resize(need_);
  }

  // A tenant of the taker's own priority is left at least `fair_share` slots that help it.
  void TakeSurplus(int fair_share) {
    if (done()) return;
    for (Berth* berth : pool_) {
      if (berth->owner != nullptr && berth->owner != &taker_ &&
          (Size(*berth->owner) > berth->owner->min || Outranks(&taker_, berth->owner))) {
        Donor& donor = donors_[berth->owner->ticket];
        donor.tenant = berth->owner;
        donor.left = Size(*berth->owner);
        donor.berths.push_back(berth);
      }
    }
    while (!done()) {
      Donor* donor = BestDonor(fair_share);
      if (donor == nullptr) return;
      // Its newest workers go first: they may not even have joined yet.
      const auto newest = std::ranges::max_element(donor->berths, {}, [&](Berth* berth) {
        return std::ranges::find(donor->tenant->berths, berth);
      });
      found_.push_back(*newest);
      donor->berths.erase(newest);
      --donor->left;
    }
  }

  void Evict() {
    std::vector<Donor*> victims;
    for (auto& [ticket, donor] : donors_) {
      if (Outranks(&taker_, donor.tenant) && !donor.berths.empty()) victims.push_back(&donor);
    }
    std::ranges::sort(victims, [](Donor* a, Donor* b) { return Outranks(b->tenant, a->tenant); });
    int64_t spare = std::ssize(found_) - need_;
    size_t count = 0;
    for (; spare < 0 && count < victims.size(); ++count)
      spare += std::ssize(victims[count]->berths);
    for (const Donor* victim : victims | std::views::take(count) | std::views::reverse) {
      // A larger victim may have made this one needless.
      if (std::ssize(victim->berths) <= spare) {
        spare -= std::ssize(victim->berths);
        continue;
      }
      evicted_.push_back(victim->tenant);
      // First in line, so that others are not shrunk for slots that the eviction frees anyway.
      found_.insert(found_.begin(), victim->berths.begin(), victim->berths.end());
    }
  }

  // Takes what was found from those who hold it, and returns it.
  Berths Vacate() {
    for (Tenant* victim : evicted_) Shrink(*victim, 0);
    std::ranges::stable_partition(found_, [](Berth* berth) { return berth->owner == nullptr; });
    found_.resize(need_);
    for (Berth* berth : found_) Assign(berth, nullptr);
    return found_;
  }

  void Commit() {
    for (Berth* berth : Vacate()) Assign(berth, &taker_);
    taker_.pools = {&pool_};
  }

  // Those that Vacate may take from.
  std::vector<Tenant*> Donors() const {
    std::vector<Tenant*> tenants;
    tenants.reserve(donors_.size());
    for (const auto& [ticket, donor] : donors_) tenants.push_back(donor.tenant);
    return tenants;
  }

 private:
  struct Donor {
    Tenant* tenant = nullptr;
    int left = 0;
    Berths berths;
  };

  Donor* BestDonor(int fair_share) {
    Donor* best = nullptr;
    std::tuple<bool, int, int, int64_t> best_cost;
    for (auto& [ticket, donor] : donors_) {
      const Tenant& tenant = *donor.tenant;
      if (donor.berths.empty() || donor.left <= tenant.min) continue;
      const bool idle = IsIdle(tenant, donor.left);
      const bool owed = tenant.priority < taker_.priority ||
                        (tenant.priority == taker_.priority && donor.left > fair_share);
      const auto cost = std::tuple(!idle, tenant.priority, -donor.left, -ticket);
      if ((idle || owed) && (best == nullptr || cost < best_cost)) {
        best = &donor;
        best_cost = cost;
      }
    }
    return best;
  }

  Tenant& taker_;
  const Pool& pool_;
  int need_;
  Berths found_;
  std::map<int64_t, Donor> donors_;
  std::vector<Tenant*> evicted_;
};

// What a tenant may take besides free slots.
struct Rights {
  // See Search::TakeSurplus. Without it, nothing.
  std::optional<int> fair_share;
  bool evict = false;
};

constexpr Rights kForMinimum = {.fair_share = 0, .evict = true};

void TakeFromOthers(Search& search, Rights rights) {
  if (rights.fair_share) search.TakeSurplus(*rights.fair_share);
  if (rights.evict) search.Evict();
}

// Room for `need` more slots in a tenant's quota, which the others that share it give up at once.
// The pool may yet fail to supply the slots, so they get it back unless Keep is called.
class Reservation {
 public:
  Reservation(Tenant& taker, int need, Rights rights) {
    if (taker.quota == nullptr) return;
    const auto excess = static_cast<int>(std::ssize(taker.quota->held) + need - taker.quota->limit);
    if (excess <= 0) return;
    Search search(taker, taker.quota->held, excess);
    TakeFromOthers(search, rights);
    granted_ = search.done();
    if (!granted_) return;
    for (Tenant* donor : search.Donors()) before_.emplace_back(donor, donor->berths);
    search.Vacate();
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  ~Reservation() {
    for (auto& [donor, berths] : before_) {
      for (Berth* berth : berths) {
        if (berth->owner == nullptr) Assign(berth, donor);
      }
      donor->berths = std::move(berths);
    }
  }

  bool granted() const { return granted_; }
  void Keep() { before_.clear(); }

 private:
  bool granted_ = true;
  std::vector<std::pair<Tenant*, Berths>> before_;
};

// The smallest need that each pool or quota could not meet. Tenants are served from the strongest
// claim down, so a later need that is no smaller cannot be met either, and costs no search.
class Shortages {
 public:
  bool RulesOut(const void* source, int need) const {
    const auto found = smallest_.find(source);
    return found != smallest_.end() && need >= found->second;
  }
  void Add(const void* source, int need) { smallest_[source] = need; }

 private:
  std::map<const void*, int> smallest_;
};

bool FindMinimum(Tenant& tenant, Shortages& shortages) {
  const int need = tenant.min - Size(tenant);
  const auto ruled_out = [&](const void* source) { return shortages.RulesOut(source, need); };
  // What a tenant holds is not counted by its search, and is about to be freed for others.
  const auto note_shortage = [&](const void* source) {
    if (tenant.berths.empty()) shortages.Add(source, need);
  };
  if (ruled_out(tenant.quota) || std::ranges::all_of(tenant.pools, ruled_out)) return false;
  Reservation reservation(tenant, need, kForMinimum);
  if (!reservation.granted()) {
    note_shortage(tenant.quota);
    return false;
  }
  // Any pool with free slots is better than one in which others must make room.
  for (const bool forceful : {false, true}) {
    for (const Pool* pool : tenant.pools) {
      if (ruled_out(pool)) continue;
      Search search(tenant, *pool, need);
      search.TakeFree();
      if (forceful) TakeFromOthers(search, kForMinimum);
      if (search.done()) {
        reservation.Keep();
        search.Commit();
        return true;
      }
      if (forceful) note_shortage(pool);
    }
  }
  return false;
}

void GiveMinimum(Tenant& tenant, Shortages& shortages) {
  if (FindMinimum(tenant, shortages) || tenant.berths.empty()) return;
  shortages = {};
  Shrink(tenant, 0);
}

// With `for_speed`, only to sizes that are faster, and from other tenants too. Without, by any free
// slot.
void Grow(std::span<Tenant* const> tenants, bool for_speed) {
  std::map<std::tuple<int, int, int64_t>, Tenant*> queue;
  const auto enqueue = [&](Tenant* tenant) {
    queue[{-tenant->priority, Size(*tenant), tenant->ticket}] = tenant;
  };
  for (Tenant* tenant : tenants) {
    if (!tenant->frozen && !tenant->berths.empty()) enqueue(tenant);
  }
  Shortages shortages;
  while (!queue.empty()) {
    Tenant& tenant = *queue.extract(queue.begin()).mapped();
    const int size = Size(tenant);
    const int wanted = for_speed ? NextFasterCount(tenant.replicas, size) : size + 1;
    const int need = wanted - size;
    const Pool* pool = tenant.pools.front();
    if (wanted > tenant.max || shortages.RulesOut(pool, need) ||
        shortages.RulesOut(tenant.quota, need)) {
      continue;
    }
    // A larger tenant's failure says less: the next one could take from its surplus.
    const auto note_shortage = [&](const void* source) {
      if (size == tenant.min) shortages.Add(source, need);
    };
    const Rights rights = for_speed ? Rights{.fair_share = wanted} : Rights{};
    Reservation reservation(tenant, need, rights);
    if (!reservation.granted()) {
      note_shortage(tenant.quota);
      continue;
    }
    Search search(tenant, *pool, need);
    search.TakeFree();
    TakeFromOthers(search, rights);
    if (!search.done()) {
      note_shortage(pool);
      continue;
    }
    reservation.Keep();
    search.Commit();
    enqueue(&tenant);
  }
}

// Brings every tenant within its maximum, and every quota within its limit.
void EnforceLimits(const std::vector<Tenant*>& tenants) {
  std::set<Quota*> quotas;
  for (const Tenant* tenant : tenants) {
    Quota* quota = tenant->quota;
    if (quota == nullptr) continue;
    if (quotas.insert(quota).second) quota->held.clear();
    quota->held.insert(quota->held.end(), tenant->berths.begin(), tenant->berths.end());
  }
  for (Tenant* tenant : tenants) Shrink(*tenant, tenant->max);
  for (Quota* quota : quotas) {
    // As if for a job that outranks them all, and needs nothing.
    Tenant first{.priority = std::numeric_limits<int>::max(), .ticket = -1, .quota = quota};
    Reservation(first, 0, kForMinimum).Keep();
  }
}

void AllocateOnce(const std::vector<Tenant*>& tenants) {
  for (auto level = tenants.begin(); level != tenants.end();) {
    const auto end = std::find_if(level, tenants.end(), [&](const Tenant* tenant) {
      return tenant->priority != (*level)->priority;
    });
    Shortages shortages;
    for (Tenant* tenant : std::span(level, end)) {
      if (!tenant->frozen && Size(*tenant) < tenant->min) GiveMinimum(*tenant, shortages);
    }
    Grow(std::span(level, end), /*for_speed=*/true);
    level = end;
  }
  Grow(tenants, /*for_speed=*/false);
}

std::vector<int> Sizes(const std::vector<Tenant*>& tenants) {
  std::vector<int> sizes(tenants.size());
  std::ranges::transform(tenants, sizes.begin(), [](const Tenant* each) { return Size(*each); });
  return sizes;
}

}  // namespace

bool Outranks(const Tenant* a, const Tenant* b) {
  return std::pair(b->priority, a->ticket) < std::pair(a->priority, b->ticket);
}

void Allocate(std::vector<Tenant*> tenants) {
  std::ranges::sort(tenants, Outranks);
  EnforceLimits(tenants);
  // One move can make room for another that was passed over. A few rounds find them all.
  for (int round = 0; round < kMostRounds; ++round) {
    const std::vector<int> before = Sizes(tenants);
    AllocateOnce(tenants);
    if (Sizes(tenants) == before) return;
  }
}

}  // namespace ballast
