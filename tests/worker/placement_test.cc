#include "worker/engine/sharding/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

namespace ballast {
namespace {

using testing::Contains;
using testing::Not;

// The parameters of a transformer, in thousands.
PlacementRequest Transformer(std::vector<int> nodes, int copies) {
  PlacementRequest request{
      .bytes = {32'000, 2'000, 32'000}, .nodes = std::move(nodes), .copies = copies};
  for (int layer = 0; layer < 48; ++layer) {
    request.bytes.insert(request.bytes.end(), {3'000, 3, 1'000, 1, 4'000, 4, 4'000, 1, 1, 1});
  }
  request.frozen.resize(request.bytes.size());
  return request;
}

std::vector<int64_t> Loads(const PlacementRequest& request, const Holders& holders) {
  std::vector<int64_t> loads(request.nodes.size());
  for (size_t i = 0; i < holders.size(); ++i) {
    for (const int rank : holders[i]) loads[rank] += request.bytes[i];
  }
  return loads;
}

// By rank, the bytes that it has `after` and had not `before`.
std::vector<int64_t> Gains(const PlacementRequest& request, const Holders& before, Holders after) {
  for (size_t i = 0; i < after.size(); ++i) {
    std::erase_if(after[i], [&](int rank) { return std::ranges::count(before[i], rank) > 0; });
  }
  return Loads(request, after);
}

TEST(Placement, StaysEvenThroughResizesThatNeedLittleRoom) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose.
  for (const int copies : {1, 2, 3}) {
    int workers = 8;
    Holders holders = PlanPlacement(Transformer(std::vector<int>(workers), copies), {});
    for (int resize = 0; resize < 100; ++resize) {
      const int next = 1 + static_cast<int>(random() % 12);
      PlacementRequest request = Transformer(std::vector<int>(std::max(workers, next)), copies);
      for (int rank = next; rank < workers; ++rank) request.leaving.push_back(rank);
      const Holders after = PlanPlacement(request, holders);
      SCOPED_TRACE(testing::Message() << copies << " copies, " << workers << " to " << next);

      for (const std::vector<int>& ranks : after) {
        ASSERT_EQ(std::set(ranks.begin(), ranks.end()).size(), std::min(copies, next));
        ASSERT_LT(ranks.back(), next);
      }
      std::vector<int64_t> loads = Loads(request, after);
      loads.resize(next);
      EXPECT_LE(std::ranges::max(loads) * 100, std::ranges::min(loads) * 110);
      const std::vector<int64_t> gains = Gains(request, holders, after);
      // The gradients, which are not there between steps, are half as large as AdamW's state.
      const std::vector<int64_t> had = Loads(request, holders);
      for (int rank = 0; rank < next; ++rank) {
        EXPECT_LE((had[rank] + gains[rank]) * 100, std::max(had[rank], loads[rank]) * 150);
      }
      holders = after;
      workers = next;
    }
  }
}

TEST(Placement, AfterALossLittleButTheLostCopiesMoves) {
  PlacementRequest request = Transformer(std::vector<int>(8), 2);
  const Holders before = PlanPlacement(request, {});
  EXPECT_EQ(PlanPlacement(request, before), before);
  request.leaving = {3};
  const Holders after = PlanPlacement(request, before);
  const std::vector<int64_t> gains = Gains(request, before, after);
  EXPECT_LE(std::reduce(gains.begin(), gains.end()) * 100, Loads(request, before)[3] * 120);
  for (const std::vector<int>& ranks : after) EXPECT_THAT(ranks, Not(Contains(3)));
}

TEST(Placement, CopiesAreOnDifferentNodesAlsoWhenANodeJoins) {
  const Holders in_one_node = PlanPlacement(Transformer({0, 0, 0}, 2), {});
  for (const std::vector<int>& nodes : std::vector<std::vector<int>>{
           {0, 0, 0, 1}, {0, 0, 0, 1, 1, 1}, {0, 0, 0, 0, 1, 1, 1, 1, 2}}) {
    const PlacementRequest request = Transformer(nodes, 2);
    for (const Holders& before : {Holders(), in_one_node}) {
      const Holders after = PlanPlacement(request, before);
      for (const std::vector<int>& ranks : after) ASSERT_NE(nodes[ranks[0]], nodes[ranks[1]]);
      const std::vector<int64_t> loads = Loads(request, after);
      EXPECT_LE(std::max({loads[0], loads[1], loads[2]}) * 100,
                std::min({loads[0], loads[1], loads[2]}) * 112);
    }
  }
}

TEST(Placement, OneWorkerOnASecondNodeIsNotGivenEverything) {
  const PlacementRequest request = Transformer({0, 0, 0, 0, 0, 0, 0, 1}, 2);
  EXPECT_EQ(MostCopiesInNode(request), 2);
  const std::vector<int64_t> loads = Loads(request, PlanPlacement(request, {}));
  EXPECT_LE(std::ranges::max(loads) * 100, std::ranges::min(loads) * 105);
}

TEST(Placement, TrainedParametersAreEvenWhateverIsFrozen) {
  const PlacementRequest request{.bytes = {1000, 10, 10, 10, 10},
                                 .frozen = {true, false, false, false, false},
                                 .nodes = {0, 0}};
  Holders holders = PlanPlacement(request, {});
  holders[0].clear();
  EXPECT_THAT(Loads(request, holders), testing::ElementsAre(20, 20));
}

}  // namespace
}  // namespace ballast
