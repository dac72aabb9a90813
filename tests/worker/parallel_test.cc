#include <gmock/gmock.h>
#include <sched.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/tree_sum.h"

namespace ballast {
namespace {

// Records how it was summed. Like floating-point addition, it commutes and does not associate.
struct Expression {
  std::string text;
  void operator+=(const Expression& other) {
    text = "(" + std::min(text, other.text) + "+" + std::max(text, other.text) + ")";
  }
};

std::string SumOn(int replicas, int workers, std::mt19937& random) {
  TreeSum<Expression> whole(replicas);
  for (int worker = 0; worker < workers; ++worker) {
    const Range hosted = SplitRange(replicas, workers, worker);
    std::vector<int64_t> leaves(hosted.size());
    std::iota(leaves.begin(), leaves.end(), hosted.begin);
    std::ranges::shuffle(leaves, random);
    TreeSum<Expression> own(replicas);
    for (const int64_t leaf : leaves) own.Add({leaf, 1}, {std::to_string(leaf)});
    const auto partials = own.Take();
    const std::vector<Subtree> cover = Cover(hosted, replicas);
    EXPECT_EQ(partials.size(), cover.size());
    for (size_t i = 0; i < cover.size(); ++i) whole.Add(cover[i], partials.at(i).sum);
  }
  return whole.Take().at(0).sum.text;
}

TEST(TreeSum, IsOneExpressionOnAnyWorkersInAnyOrder) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose.
  EXPECT_EQ(SumOn(6, 1, random), "(((0+1)+(2+3))+(4+5))");
  for (int replicas = 1; replicas <= 40; ++replicas) {
    const std::string alone = SumOn(replicas, 1, random);
    for (int workers = 2; workers <= replicas; ++workers) {
      ASSERT_EQ(SumOn(replicas, workers, random), alone) << replicas << " on " << workers;
    }
  }
}

void CheckWaves(Layout layout) {
  std::vector<int> seen;
  std::set<bool> last_is_shared;
  for (layout.rank = 0; layout.rank < layout.workers; ++layout.rank) {
    const std::vector<Layout::Wave> waves = layout.Waves();
    last_is_shared.insert(waves.back().shared);
    for (const Layout::Wave& wave : waves) {
      for (const int replica : wave.replicas) {
        ASSERT_EQ(layout.HostOf(replica), layout.rank);
        ASSERT_TRUE(wave.shared || std::ssize(wave.replicas) == layout.GroupOf(replica).size());
        seen.push_back(replica);
      }
    }
  }
  ASSERT_EQ(std::set(seen.begin(), seen.end()).size(), layout.replicas);
  ASSERT_EQ(seen.size(), layout.replicas);
  ASSERT_EQ(last_is_shared.size(), 1);
}

TEST(Layout, WavesRunEachReplicaOnceWithItsGroup) {
  for (int replicas = 1; replicas <= 16; ++replicas) {
    for (int group = 1; group <= replicas; ++group) {
      for (int workers = 1; workers <= replicas; ++workers) CheckWaves({replicas, group, workers});
    }
  }
}

TEST(ReplicaScheduler, BodiesRunInOrderFromYieldToYield) {
  ReplicaScheduler scheduler;
  std::string log;
  const auto body = [&](int i) {
    for (int lap = 0; lap < 2; ++lap) {
      log += std::to_string(i);
      scheduler.Yield();
    }
  };
  for (const int count : {3, 1}) scheduler.Run(count, body, [&] { log += "|"; });
  EXPECT_EQ(log, "012|012|0|0|");
}

// A thread pool or a loader that a body starts inherits its cores.
TEST(ReplicaScheduler, NoThreadIsLeftOnOneCore) {
  const auto cores = [] {
    cpu_set_t allowed{};
    EXPECT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    return CPU_COUNT(&allowed);
  };
  const int all = cores();
  std::vector<int> seen;
  const auto look = [&] { seen.push_back(cores()); };
  ReplicaScheduler scheduler;
  const auto body = [&](int /*index*/) {
    look();
    scheduler.Yield();
    look();
  };
  scheduler.Run(2, body, look);
  look();
  EXPECT_EQ(seen, std::vector(6, all));
}

TEST(ReplicaScheduler, TheFirstErrorUnwindsTheOthersAndLeavesItUsable) {
  ReplicaScheduler scheduler;
  int finished = 0;
  const auto body = [&](int i) {
    if (i == 2) throw std::out_of_range("first");
    scheduler.Yield();
    ++finished;
  };
  EXPECT_THROW(scheduler.Run(4, body, [] {}), std::out_of_range);
  EXPECT_EQ(finished, 0);
  scheduler.Run(2, body, [] {});
  EXPECT_EQ(finished, 2);
}

}  // namespace
}  // namespace ballast
