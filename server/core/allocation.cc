#include "server/core/allocation.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <tuple>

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

void Release(Tenant& tenant) {
  for (Berth* berth : tenant.berths) berth->owner = nullptr;
  tenant.berths.clear();
}

// The search for `need` more slots for one tenant in one pool. Nothing changes until Commit.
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
    for (const Donor* victim : victims) {
      if (done()) return;
      evicted_.push_back(victim->tenant);
      // First in line, so that others are not shrunk for slots that the eviction frees anyway.
      found_.insert(found_.begin(), victim->berths.begin(), victim->berths.end());
    }
  }

  void Commit() {
    for (Tenant* victim : evicted_) Release(*victim);
    std::ranges::stable_partition(found_, [](Berth* berth) { return berth->owner == nullptr; });
    for (Berth* berth : std::span(found_).first(need_)) {
      if (berth->owner != nullptr) std::erase(berth->owner->berths, berth);
      berth->owner = &taker_;
      taker_.berths.push_back(berth);
    }
    taker_.pools = {&pool_};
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

// The smallest need that each pool could not meet. Tenants are served from the strongest claim
// down, so a later need that is no smaller cannot be met either, and costs no search.
class Shortages {
 public:
  bool RulesOut(const Pool* pool, int need) const {
    const auto found = smallest_.find(pool);
    return found != smallest_.end() && need >= found->second;
  }
  void Add(const Pool* pool, int need) { smallest_[pool] = need; }

 private:
  std::map<const Pool*, int> smallest_;
};

void GiveMinimum(Tenant& tenant, Shortages& shortages) {
  const int need = tenant.min - Size(tenant);
  // Any pool with free slots is better than one in which others must make room.
  for (const bool forceful : {false, true}) {
    for (const Pool* pool : tenant.pools) {
      if (shortages.RulesOut(pool, need)) continue;
      Search search(tenant, *pool, need);
      search.TakeFree();
      if (forceful) {
        search.TakeSurplus(/*fair_share=*/0);
        search.Evict();
      }
      if (search.done()) {
        search.Commit();
        return;
      }
      // What a tenant holds is not counted by its search, and is about to be freed for others.
      if (forceful && tenant.berths.empty()) shortages.Add(pool, need);
    }
  }
  if (!tenant.berths.empty()) shortages = {};
  Release(tenant);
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
    const Pool* pool = tenant.pools.front();
    if (wanted > tenant.max || shortages.RulesOut(pool, wanted - size)) continue;
    Search search(tenant, *pool, wanted - size);
    search.TakeFree();
    if (for_speed) search.TakeSurplus(/*fair_share=*/wanted);
    if (search.done()) {
      search.Commit();
      enqueue(&tenant);
    } else if (size == tenant.min) {
      // A larger tenant's failure says less: the next one could take from its surplus.
      shortages.Add(pool, wanted - size);
    }
  }
}

void AllocateOnce(const std::vector<Tenant*>& tenants) {
  for (Tenant* tenant : tenants) {
    for (; Size(*tenant) > tenant->max; tenant->berths.pop_back()) {
      tenant->berths.back()->owner = nullptr;
    }
  }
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
  // One move can make room for another that was passed over. A few rounds find them all.
  for (int round = 0; round < kMostRounds; ++round) {
    const std::vector<int> before = Sizes(tenants);
    AllocateOnce(tenants);
    if (Sizes(tenants) == before) return;
  }
}

}  // namespace ballast
