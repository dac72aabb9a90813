// The core's answers to the faults that are hard to time with real processes.

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

class FaultsTest : public CoreTest {
 protected:
  FaultsTest() {
    AddNode("a", 2);
    AddNode("b", 2);
    Queue("j", "workers { min: 1 max: 4 } max_restarts: 1");
    Settle();
  }
};

TEST_F(FaultsTest, AStaleWorkerCannotCommit) {
  silent_ = {"j/3"};
  Pass(absl::Seconds(11));
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2));
  EXPECT_TRUE(absl::IsAborted(Commit("j", 3, 50)));

  Do(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 1 }"));
  Do(Tick{});
  EXPECT_TRUE(absl::IsFailedPrecondition(Commit("j", 2, 50)));
  EXPECT_TRUE(job("j").checkpoints().empty());
}

TEST_F(FaultsTest, AJobCannotTakeAnothersIdForItsName) {
  const auto named = [](const std::string& name, const std::string& id, const std::string& more) {
    return Submit{
        FromText<v1::SubmitJobRequest>("spec { command: 'x' name: '" + name + "' } " + more), id};
  };
  EXPECT_THAT(Try(named("j", "k", "")).message(), HasSubstr("j is the id of another job"));
  Do(named("m", "k", ""));
  EXPECT_TRUE(absl::IsUnavailable(Try(named("other", "m", ""))));
}

TEST_F(FaultsTest, AnEditedProgramChangesNoSettingOfAJobThatRuns) {
  Exit("j", 3, "signal: 9");
  Do(Tick{});
  Do(FromText<v1::JoinRequest>(
      "key { job_id: 'j' worker: 4 } release: '0.3.0' "
      "training { global_batch: 64 steps: 200 optimizer { kind: OPTIMIZER_KIND_ADAM } }"));
  EXPECT_EQ(job("j").training().steps(), 100);
  EXPECT_THAT(events_.back(), HasSubstr("training.steps changed from 100 to 200"));
}

TEST_F(FaultsTest, WhatFollowsTrainingHasNoDeadlineButCanBeCancelled) {
  Do(FromText<v1::JoinRequest>(
      "key { job_id: 'j' worker: 0 } release: '0.3.0' outlives_training: true"));
  Must(Commit("j", 0, 100, "parked: true finished: true"));
  silent_ = {"j/0"};
  Pass(absl::Minutes(2));
  ASSERT_THAT(job("j").workers(), SizeIs(1));
  EXPECT_FALSE(job("j").workers(0).kill());
  Do(FromText<v1::CancelJobRequest>("job: 'j'"));
  EXPECT_TRUE(job("j").workers(0).kill());
  Exit("j", 0, "signal: 9");
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_CANCELLED);
}

TEST_F(FaultsTest, NobodyCountsOnTheSlotsOfAProgramThatRunsOn) {
  Do(FromText<v1::JoinRequest>(
      "key { job_id: 'j' worker: 0 } release: '0.3.0' outlives_training: true"));
  Must(Commit("j", 0, 100, "parked: true finished: true"));
  silent_ = {"j/0"};
  Queue("low", "workers { min: 3 }");
  Settle();
  Queue("whole", "workers { min: 4 } priority: 2");
  Settle();
  EXPECT_THAT(Members("low"), SizeIs(3));
  Queue("urgent", "workers { min: 1 } priority: 1");
  Settle();
  EXPECT_THAT(Members("urgent"), SizeIs(1));
}

TEST_F(FaultsTest, AProgramThatHasLostItsMainWorkerFinishesOnceMore) {
  Do(FromText<v1::JoinRequest>(
      "key { job_id: 'j' worker: 1 } release: '0.3.0' outlives_training: true"));
  Exit("j", 0, "signal: 9");
  Do(FromText<v1::CommitCheckpointRequest>(
      "key { job_id: 'j' worker: 1 } checkpoint { step: 100 } generation: 1 finished: true"));
  EXPECT_EQ(job("j").target(), v1::JOB_STATE_RUNNING);
  Must(Commit("j", 1, 100, "parked: true finished: true"));
  EXPECT_EQ(job("j").target(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(FaultsTest, AMilestoneThatNobodyReportsIsListedAsMissed) {
  Do(FromText<v1::CancelJobRequest>("job: 'j'"));
  Queue("k", "checkpoint { keep_every_steps: 10 }");
  Settle();
  for (const int step : {10, 20, 50}) Must(Commit("k", 0, step));
  const auto at = [](int64_t step) { return testing::Property(&v1::MissedCheckpoint::step, step); };
  EXPECT_THAT(job("k").missed_checkpoints(), ElementsAre(at(30), at(40)));
}

TEST_F(FaultsTest, AJobThatHasGivenUpTriesOnceToSave) {
  silent_ = {"j/0", "j/1", "j/2", "j/3"};
  const auto break_generation = [this] {
    const int64_t number = job("j").generation().number();
    Report("j", 0,
           absl::StrCat("broken_generation: ", number, " break_kind: BREAK_KIND_COLLECTIVE"));
    now_ += absl::Seconds(3);
    for (int worker = 0; worker < 4; ++worker) Report("j", worker, "");
    Do(Tick{});
  };
  break_generation();
  break_generation();
  EXPECT_EQ(Message("j"), "saving before it fails");
  break_generation();
  silent_.clear();
  Settle();
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(Message("j"), HasSubstr("gave up after 1 restart"));
}

TEST_F(FaultsTest, ASlotIsNotReusedUntilItsProcessIsReaped) {
  silent_ = {"j/3"};
  Pass(absl::Seconds(20));
  EXPECT_EQ(job("j").next_worker_id(), 4);
  silent_.clear();
  Settle();
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2, 4));
}

TEST_F(FaultsTest, ACutOffNodeCostsNoRestartEvenIfCollectivesFailFirst) {
  silent_ = {"b"};
  Report("j", 0, "broken_generation: 1 break_kind: BREAK_KIND_COLLECTIVE");
  Pass(absl::Seconds(9));
  EXPECT_THAT(Members("j"), SizeIs(4));
  Pass(absl::Seconds(2));
  EXPECT_THAT(Members("j"), ElementsAre(0, 1));
  EXPECT_EQ(job("j").failures(), 0);
}

TEST_F(FaultsTest, ACollectiveThatFailsWithEveryoneAliveIsRedoneAsAFailure) {
  Report("j", 1, "broken_generation: 1 break_kind: BREAK_KIND_COLLECTIVE break_cause: 'reset'");
  Pass(absl::Seconds(3));
  EXPECT_EQ(job("j").generation().number(), 2);
  EXPECT_THAT(job("j").failure().cause(), HasSubstr("rank 1 on a: reset"));
}

TEST_F(FaultsTest, ARestartedCoordinatorAllowsOneTimeout) {
  silent_ = {"a", "b"};
  now_ += absl::Hours(1);
  Do(Restart{});
  Pass(absl::Seconds(9));
  EXPECT_THAT(Members("j"), SizeIs(4));
  Pass(absl::Seconds(2));
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_QUEUED);
}

TEST_F(FaultsTest, AJobThatTrainsDoesNotFailBecauseItCannotGrow) {
  Exit("j", 3, "signal: 15");
  for (int joiner = 4; joiner < 10; ++joiner) {
    silent_ = {absl::StrCat("j/", joiner)};
    while (job("j").next_worker_id() == joiner) Pass(absl::Seconds(1));
    Exit("j", joiner, "code: 1 note { kind: EXIT_KIND_PERMANENT cause: 'no data on this node' }");
  }
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2));
  EXPECT_EQ(job("j").failures(), 0);
}

TEST_F(FaultsTest, AJobThatCannotSaveStillGivesUpItsSlots) {
  Do(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 4 }"));
  Exit("j", 3, "signal: 15");
  for (const int worker : {0, 1, 2})
    Report("j", worker, "settled_generation: 2 failed_save_generation: 2");
  EXPECT_THAT(Members("j"), SizeIs(3));
  Do(FromText<v1::DrainNodeRequest>("node: 'a'"));
  Do(Tick{});
  EXPECT_THAT(Members("j"), SizeIs(0));
}

TEST_F(FaultsTest, UnrecordedSavesCountAfterAResumeUnlessTheTrainingChanged) {
  for (const bool changed : {false, true}) {
    Do(FromText<v1::CancelJobRequest>("job: 'j'"));
    Settle();
    auto resume = FromText<v1::ResumeJobRequest>("job: 'j'");
    *resume.mutable_spec() = job("j").spec();
    if (changed) resume.mutable_spec()->mutable_training()->set_seed(9);
    Do(resume);
    Settle();
    EXPECT_EQ(job("j").generation().adopt_from(), changed ? 3 : 1);
  }
}

TEST_F(FaultsTest, AnOlderAgentOfTheSameNameIsRefused) {
  Do(FromText<v1::ReportNodeRequest>("node { name: 'b' state: NODE_STATE_READY } incarnation: 2"));
  EXPECT_THAT(Members("j"), ElementsAre(0, 1));
  EXPECT_TRUE(
      absl::IsAborted(Try(FromText<v1::ReportNodeRequest>("node { name: 'b' } incarnation: 1"))));
}

}  // namespace
}  // namespace ballast
