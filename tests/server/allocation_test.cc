#include "server/core/allocation.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <random>

namespace ballast {
namespace {

using testing::Each;
using testing::ElementsAre;

class Slots {
 public:
  explicit Slots(const std::vector<int>& nodes) {
    for (int node = 0; node < std::ssize(nodes); ++node) {
      for (int i = 0; i < nodes[node]; ++i)
        pool_.push_back(&berths_.emplace_back(Berth{.node = node}));
    }
  }

  // Adds a job at the end of the queue, and allocates.
  Tenant& Add(int min, int max, int priority = 0, int replicas = 0) {
    tenants_.emplace_back(priority, std::ssize(tenants_), min, max, std::max(replicas, max));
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
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low + 1));
    };
    Slots slots({pick(1, 8), pick(1, 8), pick(0, 8)});
    for (int job = 0; job < 8; ++job) {
      const int min = pick(1, 6);
      slots.Add(min, min + pick(0, 8), pick(0, 2), pick(1, 16));
      if (pick(0, 3) == 0) slots.Finish(slots.tenants()[pick(0, job)]);
      const std::vector<size_t> sizes = slots.Sizes();
      slots.Run();
      ASSERT_EQ(slots.Sizes(), sizes);
      for (Tenant& tenant : slots.tenants()) {
        const auto size = std::ssize(tenant.berths);
        ASSERT_TRUE(size == 0 || (size >= tenant.min && size <= tenant.max));
        ASSERT_THAT(tenant.berths, Each(testing::Field(&Berth::owner, &tenant)));
      }
    }
  }
}

}  // namespace
}  // namespace ballast
