// Real groups over shared memory, with a thread for each worker.

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>
#include <random>

#include "worker/engine/device/shared_memory.h"
#include "worker/engine/parallel/merge_tree.h"
#include "worker/engine/parallel/tree_all_reduce.h"

namespace ballast {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void OnEachWorker(const std::vector<int>& nodes, const std::function<void(Group&)>& body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto size = static_cast<int>(nodes.size());
  std::vector<std::future<void>> workers;
  workers.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    workers.push_back(std::async(std::launch::async, [&, rank] {
      const std::unique_ptr<Group> group =
          ConnectSharedMemory({.rank = rank, .size = size, .nodes = nodes, .store = store});
      ASSERT_NE(group, nullptr);
      body(*group);
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
}

TEST(SharedMemory, CarriesCollectivesThatOverlapAndOutgrowItsRings) {
  constexpr int64_t kLength = 1'000'003;
  OnEachWorker({0, 0, 0}, [](Group& group) {
    const at::Tensor values = at::arange(3 * kLength);
    const at::Tensor all = at::empty_like(values);
    const at::Tensor bytes = at::full({5}, group.rank(), at::kByte);
    const Group::Pending gathered = group.AllGather(all, values.chunk(3)[group.rank()]);
    group.Broadcast(bytes, /*root=*/1)();
    gathered();
    EXPECT_TRUE(all.equal(values));
    EXPECT_TRUE(bytes.equal(at::ones_like(bytes)));
  });
}

TEST(SharedMemory, APeerThatLeavesOrSendsAnotherSizeBreaksTheGroup) {
  for (const bool leaves : {true, false}) {
    OnEachWorker({0, 0}, [&](Group& group) {
      const auto receive = [&] { group.Broadcast(at::zeros({2 + group.rank()}), /*root=*/1)(); };
      if (group.rank() == 0) {
        EXPECT_THAT(receive, ThrowsMessage<GroupBroken>(
                                 HasSubstr(leaves ? "rank 1 has left" : "sent 12 bytes where 8")));
      } else if (!leaves) {
        receive();
      }
    });
  }
}

TEST(TreeAllReduce, GivesTheBitsOfOneWorkerOnAnyNodes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose.
  at::manual_seed(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<int> nodes(2 + (random() % 8));
    for (size_t i = 1; i < nodes.size(); ++i) nodes[i] = nodes[i - 1] + (random() % 3 == 0 ? 1 : 0);
    const auto workers = static_cast<int>(nodes.size());
    const auto replicas = static_cast<int>(workers + (random() % 14));
    const at::Tensor leaves =
        at::randn({replicas, workers * static_cast<int64_t>(1 + (random() % 9))});
    const auto partials_of = [&](Range range) {
      TreeSum<at::Tensor> tree(replicas);
      for (int64_t i = range.begin; i < range.end; ++i) tree.Add({i, 1}, leaves[i].clone());
      std::vector<at::Tensor> sums;
      for (const auto& partial : tree.Take()) sums.push_back(partial.sum);
      return sums;
    };
    TreeAllReduce::Deliveries deliveries(workers);
    for (std::vector<Range>& parts : deliveries) {
      for (int64_t begin = 0, end = 0; begin < leaves.size(1); begin = end) {
        end = std::min<int64_t>(leaves.size(1), begin + 1 + (random() % 20));
        if (random() % 3 == 0) parts.push_back({begin, end});
      }
    }
    OnEachWorker(nodes, [&](Group& group) {
      const Layout layout{replicas, 1, workers, group.rank()};
      const TreeAllReduce all_reduce(layout, group, /*fast=*/false);
      TreeAllReduce::Sum sum = all_reduce.Start(partials_of(layout.hosted()));
      while (!sum.has_issued_all()) sum.Advance();
      EXPECT_TRUE(sum.Await().equal(partials_of({0, replicas})[0]))
          << replicas << " replicas on the nodes " << testing::PrintToString(nodes);

      TreeAllReduce::Sum some = all_reduce.Start(partials_of(layout.hosted()), deliveries);
      while (!some.has_issued_all()) some.Advance();
      std::vector<at::Tensor> expected = {at::empty({0})};
      for (const Range part : deliveries[group.rank()]) {
        expected.push_back(sum.Await().slice(0, part.begin, part.end));
      }
      EXPECT_TRUE(some.Await().equal(at::cat(expected))) << "trial " << trial;
    });
  }
}

// By replica, how its group's rows were merged. All workers go through their trees in step.
std::vector<std::string> MergeOn(Layout layout) {
  using Rows = std::vector<std::string>;
  std::vector<MergeTree> trees;
  std::vector<Rows> rows(layout.workers);
  for (layout.rank = 0; layout.rank < layout.workers; ++layout.rank) {
    trees.emplace_back(layout, layout.OneWave());
    for (const int replica : layout.OneWave().replicas) {
      rows[layout.rank].push_back(std::to_string(replica));
    }
  }
  for (size_t depth = 0; depth < trees[0].levels.size(); ++depth) {
    for (int from = 0; from < layout.workers; ++from) {
      const MergeTree::Level& level = trees[from].levels[depth];
      EXPECT_EQ(level.exchanges, trees[0].levels[depth].exchanges);
      auto next = level.sent.begin();
      for (int to = 0; to < layout.workers; ++to) {
        EXPECT_EQ(level.route.send[to], trees[to].levels[depth].route.receive[from]);
        for (int i = 0; level.exchanges && i < level.route.send[to]; ++i) {
          rows[to].push_back(rows[from].at(*next++));
        }
      }
    }
    for (int worker = 0; worker < layout.workers; ++worker) {
      Rows nodes;
      for (const std::vector<int>& children : trees[worker].levels[depth].nodes) {
        std::string& node = nodes.emplace_back("(");
        for (const int child : children) node += rows[worker].at(child) + " ";
        node.back() = ')';
      }
      rows[worker] = nodes;
    }
  }
  Rows roots;
  for (int replica = 0; replica < layout.replicas; ++replica) {
    const int host = layout.HostOf(replica);
    const int64_t first = layout.HostedBy(host).begin;
    roots.push_back(rows[host].at((replica / layout.group_size) - (first / layout.group_size)));
  }
  return roots;
}

TEST(MergeTree, IsOneExpressionOnAnyWorkers) {
  EXPECT_EQ(MergeOn({.replicas = 7, .group_size = 5, .fan_in = 3})[0], "((0 1 2) (3 4))");
  for (int replicas = 2; replicas <= 20; ++replicas) {
    for (int group = 2; group <= replicas; ++group) {
      for (const int fan_in : {2, 3, 8}) {
        const std::vector<std::string> alone = MergeOn({replicas, group, 1, 0, fan_in});
        for (int workers = 2; workers <= replicas; ++workers) {
          ASSERT_EQ(MergeOn({replicas, group, workers, 0, fan_in}), alone)
              << replicas << " in groups of " << group << " on " << workers;
        }
      }
    }
  }
}

}  // namespace
}  // namespace ballast
