#include "common/proto.h"
#include "server/core/views.h"
#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr char kError[] = "code: 1 note { kind: EXIT_KIND_ERROR cause: 'boom' }";

TEST_F(CoreTest, PlacesAllOrNothing) {
  AddNode("a", 3);
  Queue("j", "workers { min: 4 }");
  Settle();
  EXPECT_THAT(job("j").workers(), IsEmpty());
  EXPECT_THAT(Message("j"), HasSubstr("needs 4 slots, and the cluster has only 3"));
  AddNode("b", 1);
  Settle();
  EXPECT_THAT(Members("j"), SizeIs(4));
}

TEST_F(CoreTest, IsPausedOnlyOnceSavedAndReaped) {
  AddNode("a", 2);
  Queue("j", "workers { min: 2 }");
  Settle();
  Do(FromText<v1::PauseJobRequest>("job: 'j'"));
  EXPECT_TRUE(job("j").generation().hold());
  for (const int worker : {0, 1}) Report("j", worker, "settled_generation: 2");
  EXPECT_THAT(Members("j"), SizeIs(2));
  Must(Commit("j", 1, 7, "parked: true"));
  Exit("j", 0, "");
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_RUNNING);
  Exit("j", 1, "");
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_PAUSED);

  Do(FromText<v1::ResumeJobRequest>("job: 'j'"));
  Settle();
  EXPECT_THAT(Members("j"), ElementsAre(2, 3));
  EXPECT_EQ(job("j").generation().checkpoints(0).step(), 7);
}

TEST_F(CoreTest, FailsWithTheFirstCauseAfterMaxRestarts) {
  AddNode("a", 1);
  Queue("j", "max_restarts: 2");
  Settle();
  Exit("j", 0, kError);
  Settle();
  EXPECT_EQ(Message("j"), "waiting to retry after a failure");
  for (const int worker : {1, 2}) {
    Pass(absl::Seconds(2));
    Exit("j", worker, "signal: 11");
  }
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Message("j"), "rank 0 on a failed: boom (gave up after 2 restarts)");
}

TEST_F(CoreTest, ANewCheckpointEndsARunOfFailures) {
  AddNode("a", 1);
  Queue("j", "max_restarts: 1");
  for (int worker = 0; worker < 5; ++worker) {
    Pass(absl::Seconds(1));
    Must(Commit("j", worker, worker + 1));
    Exit("j", worker, kError);
  }
  EXPECT_TRUE(IsActive(job("j")));
}

TEST_F(CoreTest, KeepsTheNewestCheckpointsAndIgnoresLateOnes) {
  AddNode("a", 1);
  Queue("j", "checkpoint { keep: 2 }");
  Settle();
  for (const int step : {800, 900, 1000, 1000, 900}) Must(Commit("j", 0, step));
  EXPECT_THAT(ViewKeptCheckpoints(cluster_, job("j")).keep(),
              ElementsAre("/store/j/1-900", "/store/j/1-1000"));
}

TEST_F(CoreTest, ANameStandsForTheOneUnfinishedJobOrTheNewest) {
  for (const char* id : {"a", "b", "c"}) Queue(id, "name: 'same'");
  EXPECT_THAT(ErrorOf(cluster_.FindJob("same").status()), HasSubstr("a, b, c"));
  Do(FromText<v1::CancelJobRequest>("job: 'a'"));
  Do(FromText<v1::CancelJobRequest>("job: 'c'"));
  EXPECT_EQ(Must(cluster_.FindJob("same"))->id(), "b");
  Do(FromText<v1::CancelJobRequest>("job: 'same'"));
  EXPECT_EQ(Must(cluster_.FindJob("same"))->id(), "c");
}

TEST_F(CoreTest, ARangeAboveTheReplicasChangesNoTraining) {
  AddNode("a", 8);
  Queue("j", "workers { min: 1 max: 8 } training { replicas: 4 }");
  Settle();
  EXPECT_THAT(Members("j"), SizeIs(4));
  EXPECT_THAT(job("j").same_bits_ended_by(), IsEmpty());
  EXPECT_THAT(ErrorOf(Try(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 65 }"))),
              HasSubstr("allows at most 64"));
}

TEST_F(CoreTest, AnotherPlatformEndsThePromise) {
  AddNode("a", 2);
  Queue("j", "workers { min: 2 }");
  Do(Tick{});
  const std::string training = "training { global_batch: 8 steps: 1 optimizer { kind: 2 } }";
  Do(FromText<v1::JoinRequest>("key { job_id: 'j' } release: '0.3.0' platform: 'A' " + training));
  Do(FromText<v1::JoinRequest>("key { job_id: 'j' worker: 1 } release: '0.3.0' platform: 'B'"));
  for (const int worker : {0, 1}) Report("j", worker, "ready: true");
  EXPECT_THAT(job("j").same_bits_ended_by(), ElementsAre(HasSubstr("a worker on B")));
}

TEST_F(CoreTest, ALongQueueIsServedAndExplainedToItsEndInOnePass) {
  for (int i = 0; i < 300; ++i) Queue(absl::StrCat("j", i), i == 299 ? "priority: 1" : "");
  Do(Tick{});
  EXPECT_THAT(Message("j298"), testing::HasSubstr("no node is ready"));
  AddNode("a", 100);
  Do(Tick{});
  for (int i = 0; i < 300; ++i) {
    const std::string id = absl::StrCat("j", i);
    const bool placed = i < 99 || i == 299;
    EXPECT_EQ(job(id).workers_size(), placed ? 1 : 0) << id;
    EXPECT_EQ(Message(id).ends_with("ahead of it"), !placed) << id;
  }
}

}  // namespace
}  // namespace ballast
