#include "server/core/allocation.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <random>

namespace ballast {
namespace {

using testing::Each;
using testing::ElementsAre;

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int operator()(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

 private:
  std::mt19937 random_;
};

class Slots {
 public:
  explicit Slots(const std::vector<int>& nodes) {
    for (int node = 0; node < std::ssize(nodes); ++node) {
      for (int i = 0; i < nodes[node]; ++i)
        pool_.push_back(&berths_.emplace_back(Berth{.node = node}));
    }
  }

  // Adds a job at the end of the queue, and allocates.
  Tenant& Add(int min, int max, int priority = 0, int replicas = 0, Quota* quota = nullptr) {
    tenants_.emplace_back(priority, std::ssize(tenants_), min, max, std::max(replicas, max));
    tenants_.back().quota = quota;
    Run();
    return tenants_.back();
  }

  void Finish(Tenant& tenant) {
    tenant.min = tenant.max = 0;
    Run();
  }

  void Run() {
    std::vector<Tenant*> all;
    for (Tenant& tenant : tenants_) {
      tenant.pools = {&pool_};
      all.push_back(&tenant);
    }
    Allocate(all);
  }

  std::vector<size_t> Sizes() const {
    std::vector<size_t> sizes;
    sizes.reserve(tenants_.size());
    for (const Tenant& tenant : tenants_) sizes.push_back(tenant.berths.size());
    return sizes;
  }

  std::vector<const Tenant*> Owners() const {
    std::vector<const Tenant*> owners;
    owners.reserve(pool_.size());
    for (const Berth* berth : pool_) owners.push_back(berth->owner);
    return owners;
  }

  std::deque<Tenant>& tenants() { return tenants_; }

 private:
  std::deque<Berth> berths_;
  Pool pool_;
  std::deque<Tenant> tenants_;
};

TEST(Allocation, JobsOfOnePriorityShareFairly) {
  Slots slots({12});
  slots.Add(1, 12);
  EXPECT_THAT(slots.Sizes(), ElementsAre(12));
  slots.Add(1, 12);
  EXPECT_THAT(slots.Sizes(), ElementsAre(6, 6));
  slots.Add(1, 12);
  EXPECT_THAT(slots.Sizes(), ElementsAre(4, 4, 4));
}

TEST(Allocation, ShrinksALowerJobBeforeEvictingOne) {
  Slots slots({8});
  slots.Add(2, 6);
  slots.Add(2, 2);
  slots.Add(4, 4, /*priority=*/1);
  EXPECT_THAT(slots.Sizes(), ElementsAre(2, 2, 4));
  slots.Add(2, 2, /*priority=*/1);
  EXPECT_THAT(slots.Sizes(), ElementsAre(2, 0, 4, 2));
}

TEST(Allocation, EvictsNobodyForAJobThatStillWouldNotFit) {
  Slots slots({4});
  slots.Add(1, 4);
  slots.Add(5, 5, /*priority=*/9);
  EXPECT_THAT(slots.Sizes(), ElementsAre(4, 0));
}

TEST(Allocation, BackfillNeverDelaysALargeJob) {
  Slots slots({4});
  Tenant& first = slots.Add(2, 2);
  slots.Add(4, 4);
  slots.Add(2, 2);
  EXPECT_THAT(slots.Sizes(), ElementsAre(2, 0, 2));
  slots.Finish(first);
  EXPECT_THAT(slots.Sizes(), ElementsAre(0, 4, 0));
}

TEST(Allocation, SparesASmallJobIfEvictingALargerOneIsEnough) {
  Slots slots({16});
  Quota quota{.limit = 6};
  slots.Add(4, 4, 0, 0, &quota);
  const Tenant& small = slots.Add(2, 2, 0, 0, &quota);
  const std::vector<Berth*> before = small.berths;
  slots.Add(4, 4, /*priority=*/1, 0, &quota);
  EXPECT_THAT(slots.Sizes(), ElementsAre(0, 2, 4));
  EXPECT_EQ(small.berths, before);
}

TEST(Allocation, AQuotaIsSharedAsAClusterOfItsSizeWouldBe) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Dice pick(seed);
    Quota quota{.limit = pick(1, 16)};
    Slots capped({32, 32});
    Slots cluster({quota.limit});
    for (int job = 0; job < 8; ++job) {
      const int min = pick(1, 6);
      const int max = min + pick(0, 8);
      const int priority = pick(0, 2);
      const int replicas = pick(1, 16);
      capped.Add(min, max, priority, replicas, &quota);
      cluster.Add(min, max, priority, replicas);
      const int finished = pick(0, 3 * job);
      for (Slots* each : {&capped, &cluster}) {
        if (finished < job) each->Finish(each->tenants()[finished]);
      }
      ASSERT_EQ(capped.Sizes(), cluster.Sizes());
    }
  }
}

TEST(Allocation, ASlotThatBuysNoSpeedGoesToAJobThatItHelps) {
  Slots slots({5});
  slots.Add(1, 8, /*priority=*/1);
  EXPECT_THAT(slots.Sizes(), ElementsAre(5));
  slots.Add(1, 2);
  EXPECT_THAT(slots.Sizes(), ElementsAre(4, 1));
}

TEST(Allocation, AJobSpansAsFewNodesAsItCan) {
  Slots slots({2, 8, 4, 8});
  const auto nodes = [](const Tenant& tenant) {
    std::set<int> used;
    for (const Berth* berth : tenant.berths) used.insert(berth->node);
    return used;
  };
  EXPECT_THAT(nodes(slots.Add(1, 4)), ElementsAre(2));
  EXPECT_THAT(nodes(slots.Add(10, 10)), ElementsAre(0, 1));
  EXPECT_THAT(nodes(slots.Add(8, 8)), ElementsAre(3));
}

TEST(Allocation, RandomQueuesKeepTheirRangesAndComeToRest) {
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    Dice pick(seed);
    std::array<Quota, 2> quotas = {{{.limit = pick(1, 12)}, {.limit = pick(1, 12)}}};
    Slots slots({pick(1, 8), pick(1, 8), pick(0, 8)});
    for (int job = 0; job < 8; ++job) {
      const int min = pick(1, 6);
      Quota* quota = pick(0, 2) == 0 ? nullptr : &quotas[pick(0, 1)];
      if (quota != nullptr && pick(0, 5) == 0) quota->limit = pick(1, 12);
      slots.Add(min, min + pick(0, 8), pick(0, 2), pick(1, 16), quota);
      if (pick(0, 3) == 0) slots.Finish(slots.tenants()[pick(0, job)]);
      const std::vector<const Tenant*> owners = slots.Owners();
      slots.Run();
      ASSERT_EQ(slots.Owners(), owners);
      std::map<const Quota*, int64_t> held;
      for (Tenant& tenant : slots.tenants()) {
        const auto size = std::ssize(tenant.berths);
        ASSERT_TRUE(size == 0 || (size >= tenant.min && size <= tenant.max));
        ASSERT_THAT(tenant.berths, Each(testing::Field(&Berth::owner, &tenant)));
        held[tenant.quota] += size;
      }
      for (const Quota& each : quotas) ASSERT_LE(held[&each], each.limit);
    }
  }
}

}  // namespace
}  // namespace ballast
