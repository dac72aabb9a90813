#include <gmock/gmock.h>

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

class UpgradesTest : public CoreTest {
 protected:
  std::string MemberNodes() const {
    std::string names;
    for (const int id : Members("j")) names += FindWorker(job("j"), id)->node();
    std::ranges::sort(names);
    return names;
  }

  void Upgrade(const std::string& node) {
    Do(FromText<v1::DrainNodeRequest>("node: '" + node + "'"));
    Settle();
    joins_[node] = "release: '0.10.0' platform: 'new'";
    Do(FromText<v1::DrainNodeRequest>("undo: true node: '" + node + "'"));
    Settle();
  }

  void Start(const std::string& spec) {
    for (const std::string node : {"a", "b", "c", "d"}) {
      AddNode(node, 1);
      joins_.try_emplace(node, "release: '0.9.0' platform: 'old'");
    }
    Queue("j", spec);
    Settle();
  }
};

TEST_F(UpgradesTest, AJobMovesOnceHalfOfItsWorkersAreNewerAndNeverMixesThem) {
  for (const std::string sharding : {"SHARDING_NONE", "SHARDING_OPTIMIZER"}) {
    cluster_ = Cluster({.store = "/store"});
    joins_.clear();
    Start("workers { max: 4 } training { sharding: " + sharding + " }");
    Upgrade("a");
    EXPECT_EQ(MemberNodes(), "bcd");
    EXPECT_THAT(Message("j"), HasSubstr("1 worker of a newer release"));
    EXPECT_TRUE(job("j").same_bits_ended_by().empty());
    Upgrade("b");
    EXPECT_EQ(MemberNodes(), "ab");
    EXPECT_EQ(job("j").workers_size(), 2);
    EXPECT_EQ(SavedStep(job("j")), 10);
    EXPECT_THAT(job("j").same_bits_ended_by(), ElementsAre(HasSubstr("now has a worker on new")));
    Upgrade("c");
    Upgrade("d");
    EXPECT_EQ(MemberNodes(), "abcd");
    EXPECT_EQ(job("j").failures(), 0);
  }
}

TEST_F(UpgradesTest, AWorkerOf02GetsNoJobWithNewerSettings) {
  joins_["a"] = joins_["b"] = joins_["c"] = "platform: '0.2'";
  Start("workers { max: 4 } training { skip_steps { first: 1 last: 2 } }");
  EXPECT_EQ(MemberNodes(), "d");
  EXPECT_TRUE(job("j").same_bits_ended_by().empty());
  EXPECT_THAT(events_, Contains(HasSubstr("Ballast 0.2, which lacks training.skip_steps")));
}

TEST_F(UpgradesTest, ANodeWithoutTheStoreIsTriedMoreAndMoreSeldom) {
  joins_["a"] = "store_error: 'no store'";
  Start("workers { min: 2 max: 2 } max_restarts: 0 training { replicas: 4 }");
  EXPECT_EQ(MemberNodes(), "bc");
  Do(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 2 max: 4 }"));
  Settle();
  const int placed = job("j").next_worker_id();
  for (const auto& [minutes, tries] : {std::pair(9, 0), {2, 1}, {18, 1}, {2, 2}}) {
    now_ += absl::Minutes(minutes);
    Settle();
    EXPECT_EQ(job("j").next_worker_id(), placed + tries);
  }
  Upgrade("a");
  EXPECT_TRUE(job("j").excluded_nodes().empty());
}

TEST_F(UpgradesTest, AFirstNodeWhoseStoreNoOtherSeesDoesNotDisplaceThem) {
  joins_["a"] = "left_witness: true";
  joins_["b"] = joins_["c"] = joins_["d"] = "store_error: 'does not see'";
  Start("workers { max: 4 }");
  EXPECT_EQ(job("j").excluded_nodes_size(), 1);
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
}

TEST_F(UpgradesTest, AStoreThatNoNodeCanUseIsTheJobsFailure) {
  for (int i = 0; i < 20; ++i) {
    AddNode(std::to_string(i), 1);
    joins_[std::to_string(i)] = "store_error: 'no such bucket'";
  }
  Queue("j", "");
  Settle();
  EXPECT_EQ(job("j").excluded_nodes_size(), 3);
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
}

}  // namespace
}  // namespace ballast
