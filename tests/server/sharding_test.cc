// What the core does for a job whose workers each hold only a part of its state.

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "spec/defaults.h"
#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr char kSharded[] = "sharding: SHARDING_OPTIMIZER";
constexpr char kNeverSharded[] = "sharding: SHARDING_NONE";

class ShardingTest : public CoreTest {
 protected:
  // The job "j" has 8 replicas, and trains on the 4 slots that there are.
  void Start(const std::string& training, const std::string& workers = "min: 1 max: 8") {
    AddNode("a", 2);
    AddNode("b", 2);
    Queue("j", absl::StrFormat("workers { %s } training { replicas: 8 %s }", workers, training));
    Settle();
    ASSERT_THAT(Members("j"), ElementsAre(0, 1, 2, 3));
  }

  const v1::Generation& generation() const { return job("j").generation(); }

  int64_t EventsWith(const std::string& text) const {
    return std::ranges::count_if(
        events_, [&](const std::string& each) { return absl::StrContains(each, text); });
  }

  // Each member reports it of the same generation.
  void Break(const std::string& kind) {
    const int64_t number = generation().number();
    for (const int id : Members("j")) {
      if (FindWorker(job("j"), id)->state() != v1::WORKER_STATE_MEMBER) continue;
      Report("j", id,
             absl::StrFormat(
                 "broken_generation: %d break_kind: BREAK_KIND_%s break_cause: 'no memory'", number,
                 kind));
    }
  }

  void ReportFewest(int workers) {
    for (const int id : Members("j")) {
      Report("j", id,
             absl::StrFormat("generation: %d fewest_workers: %d", generation().number(), workers));
    }
  }

  void ReportSettled() {
    const int64_t number = generation().number();
    for (const int id : Members("j")) Report("j", id, absl::StrCat("settled_generation: ", number));
  }

  void Leave(int worker) { Report("j", worker, "wants_to_leave: true"); }

  absl::Status Resize(const std::string& workers) {
    return Try(FromText<v1::ResizeJobRequest>("job: 'j' workers { " + workers + " }"));
  }

  void Pause() {
    Do(FromText<v1::PauseJobRequest>("job: 'j'"));
    Settle();
  }

  void PauseAndResume(const std::string& training) {
    Pause();
    auto resume = FromText<v1::ResumeJobRequest>("job: 'j'");
    *resume.mutable_spec() = job("j").spec();
    resume.mutable_spec()->mutable_training()->MergeFrom(FromText<v1::Training>(training));
    Do(resume);
    Settle();
  }

  // Places worker 4 on a new node, and has it ready but not yet admitted.
  void AddReadyJoiner() {
    AddNode("c", 1);
    Do(Tick{});
    Do(FromText<v1::JoinRequest>("key { job_id: 'j' worker: 4 } release: '0.3.0'"));
    Report("j", 4, "ready: true");
  }
};

TEST_F(ShardingTest, NeitherSettingHasADefaultFilledIn) {
  Start("");
  EXPECT_FALSE(job("j").training().has_sharding() || job("j").training().has_state_copies());
}

TEST_F(ShardingTest, AnUnknownChoiceIsRefused) {
  const Submit submit{
      FromText<v1::SubmitJobRequest>("spec { command: 'x' training { sharding: 7 } }"), "j"};
  EXPECT_THAT(ErrorOf(Try(submit)), HasSubstr("training.sharding: is not a known choice"));
}

TEST_F(ShardingTest, ASwitchAtAResumeKeepsTheBits) {
  Start("clip_grad_norm: 1");
  for (const char* change : {kSharded, "state_copies: 1", kNeverSharded}) PauseAndResume(change);
  EXPECT_EQ(generation().training().sharding(), v1::SHARDING_NONE);
  EXPECT_EQ(EventsWith("training.state_copies changed from unset to 1"), 1);
  EXPECT_THAT(job("j").same_bits_ended_by(), IsEmpty());
}

TEST_F(ShardingTest, UnderTheFirstNumericsOnlyAJobThatMayClipLosesThePromise) {
  Start("numerics: 1");
  PauseAndResume(kSharded);
  EXPECT_THAT(job("j").same_bits_ended_by(), IsEmpty());
  for (const char* more : {"clip_grad_norm: 1", "optimizer { kind: OPTIMIZER_KIND_PROGRAM }"}) {
    Do(FromText<v1::CancelJobRequest>("job: 'j'"));
    Settle();
    Do(FromText<v1::DeleteJobRequest>("job: 'j'"));
    Queue("j", absl::StrFormat("training { numerics: 1 %s %s }", kSharded, more));
    Settle();
    EXPECT_THAT(job("j").same_bits_ended_by(), ElementsAre(HasSubstr("numerics 1")));
  }
}

TEST_F(ShardingTest, RunningOutOfMemoryTurnsItOnOnceAndForGood) {
  Start("");
  Break("NEEDS_SHARDING");
  Report("j", 0, "broken_generation: 1 break_kind: BREAK_KIND_OUT_OF_MEMORY");
  EXPECT_EQ(generation().number(), 2);
  EXPECT_TRUE(IsSharded(generation().training()));
  EXPECT_THAT(events_,
              testing::Contains(AllOf(HasSubstr("no memory"), HasSubstr("sharding is now on"),
                                      HasSubstr("bits stay the same")))
                  .Times(1));
  EXPECT_EQ(job("j").failures(), 0);
  EXPECT_EQ(job("j").memory_floor(), 0);

  AddNode("c", 1);
  Settle();
  PauseAndResume("");
  EXPECT_THAT(Members("j"), SizeIs(5));
  EXPECT_TRUE(IsSharded(generation().training()));
  EXPECT_EQ(EventsWith("training.sharding changed"), 0);
  EXPECT_THAT(job("j").same_bits_ended_by(), IsEmpty());
}

TEST_F(ShardingTest, ItIsNotTurnedOnAgainstTheSpec) {
  Start(kNeverSharded, "min: 1 max: 4");
  Break("NEEDS_SHARDING");
  Settle();
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(Message("j"), HasSubstr("set training.sharding: optimizer"));
}

TEST_F(ShardingTest, ItIsNotTurnedOnWhereItWouldChangeTheBits) {
  Start("numerics: 1 clip_grad_norm: 1");
  Break("NEEDS_SHARDING");
  EXPECT_FALSE(IsSharded(job("j").training()));
  EXPECT_EQ(job("j").memory_floor(), 8);
}

TEST_F(ShardingTest, OneMoreWorkerIsTriedWhenAShardedJobRunsOutOfMemory) {
  Start(kSharded);
  Break("NEEDS_SHARDING");
  EXPECT_EQ(job("j").memory_floor(), 5);
  AddNode("c", 1);
  Settle();
  Break("OUT_OF_MEMORY");
  EXPECT_EQ(job("j").memory_floor(), 6);
}

TEST_F(ShardingTest, AJobWithNoMoreWorkersThanCopiesTriesTheFirstCountThatShards) {
  Start("state_copies: 5");
  Break("OUT_OF_MEMORY");
  EXPECT_EQ(job("j").memory_floor(), 6);
}

TEST_F(ShardingTest, TheAdviceNamesTheCopiesWhileThereAreSeveral) {
  Start(kSharded, "min: 1 max: 4");
  Break("OUT_OF_MEMORY");
  Settle();
  EXPECT_THAT(Message("j"), HasSubstr("lower training.state_copies"));
  auto resume = FromText<v1::ResumeJobRequest>("job: 'j'");
  *resume.mutable_spec() = job("j").spec();
  resume.mutable_spec()->mutable_training()->set_state_copies(1);
  Do(resume);
  Settle();
  Break("OUT_OF_MEMORY");
  Settle();
  EXPECT_THAT(Message("j"), AllOf(HasSubstr("workers.max"), Not(HasSubstr("state_copies"))));
}

TEST_F(ShardingTest, NoReportLowersTheFloor) {
  Start(kNeverSharded);
  Break("OUT_OF_MEMORY");
  Exit("j", 3, "signal: 15");
  Break("OUT_OF_MEMORY");
  EXPECT_EQ(job("j").memory_floor(), 8);
}

TEST_F(ShardingTest, SurvivorsThatCannotHoldTheStateGoBackToTheCheckpoint) {
  Start(kSharded);
  ReportFewest(4);
  Exit("j", 3, "signal: 15");
  ASSERT_TRUE(generation().hold());
  Break("OUT_OF_MEMORY");
  EXPECT_EQ(EventsWith("goes back to its last checkpoint"), 1);
  Settle();
  EXPECT_THAT(Members("j"), ElementsAre(4, 5, 6, 7));
}

TEST_F(ShardingTest, TheJobIsNotShrunkBelowWhatItsStateNeeds) {
  Start(kSharded);
  ReportFewest(3);
  ReportFewest(2);
  EXPECT_EQ(EventsWith("the sharded state needs at least"), 1);
  EXPECT_THAT(ErrorOf(Resize("min: 2")),
              AllOf(HasSubstr("does not fit in the memory of fewer than 3 workers"),
                    HasSubstr("training.state_copies")));
  Queue("other", "workers { min: 1 max: 4 }");
  Settle();
  EXPECT_THAT(Members("j"), SizeIs(3));
}

TEST_F(ShardingTest, AnEstimateNeverStopsTheGenerationThatMadeIt) {
  Start(kSharded);
  ReportFewest(7);
  EXPECT_EQ(job("j").memory_floor(), 4);
  EXPECT_EQ(generation().number(), 1);
  AddReadyJoiner();
  Report("j", 0, "generation: 1 fewest_workers: 7");
  EXPECT_EQ(job("j").memory_floor(), 4);
}

TEST_F(ShardingTest, AChangeOfEitherSettingClearsTheFloor) {
  Start(kSharded);
  for (const char* change : {"state_copies: 1", kNeverSharded}) {
    ReportFewest(4);
    ASSERT_EQ(job("j").memory_floor(), 4);
    PauseAndResume(change);
    EXPECT_EQ(job("j").memory_floor(), 0);
  }
  ReportFewest(4);
  EXPECT_EQ(job("j").memory_floor(), 0);
}

TEST_F(ShardingTest, LeaversStayUntilAllOfThemHaveHandedOver) {
  Start(kSharded);
  Leave(3);
  EXPECT_THAT(generation().handing_over(), ElementsAre(3));
  EXPECT_FALSE(generation().hold());
  Leave(1);
  ReportSettled();
  EXPECT_THAT(Members("j"), SizeIs(4));
  EXPECT_THAT(generation().handing_over(), ElementsAre(1, 3));
  ReportSettled();
  EXPECT_THAT(Members("j"), ElementsAre(0, 2));
  EXPECT_THAT(generation().handing_over(), IsEmpty());
  EXPECT_THAT(job("j").checkpoints(), IsEmpty());
}

TEST_F(ShardingTest, AWorkerOfAnUnshardedJobLeavesAtOnce) {
  Start("");
  Leave(3);
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2));
}

TEST_F(ShardingTest, ARecoveryGoesOnWithTheHandOverWhileEnoughStay) {
  Start(kSharded, "min: 2 max: 4");
  Leave(3);
  Exit("j", 0, "signal: 9");
  EXPECT_TRUE(generation().recovery());
  EXPECT_THAT(generation().handing_over(), ElementsAre(3));
  Exit("j", 1, "signal: 9");
  EXPECT_THAT(Members("j"), ElementsAre(2, 3));
  EXPECT_THAT(generation().handing_over(), IsEmpty());
  EXPECT_TRUE(generation().hold());
}

TEST_F(ShardingTest, WithTooFewStayingAllSaveAndStartAgain) {
  Start(kSharded, "min: 4 max: 4");
  Leave(3);
  ReportSettled();
  EXPECT_TRUE(generation().hold());
  EXPECT_THAT(generation().handing_over(), IsEmpty());
  EXPECT_THAT(Members("j"), SizeIs(4));
  Settle();
  EXPECT_THAT(Members("j"), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(generation().checkpoints(), SizeIs(1));
  EXPECT_EQ(job("j").failures(), 0);
}

TEST_F(ShardingTest, AReadyJoinerTakesALeaversPlace) {
  Start(kSharded, "min: 4 max: 4");
  Leave(3);
  AddReadyJoiner();
  ReportSettled();
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(generation().handing_over(), ElementsAre(3));
  EXPECT_FALSE(generation().hold());
  ReportSettled();
  EXPECT_THAT(Members("j"), ElementsAre(0, 1, 2, 4));
}

TEST_F(ShardingTest, AJoinerWithNoReplicaLeftForItDoesNotCount) {
  Start(kSharded, "min: 4 max: 4");
  PauseAndResume("replicas: 4");
  const std::vector<int> members = Members("j");
  Leave(members[3]);
  AddNode("c", 1);
  Do(Tick{});
  Do(FromText<v1::JoinRequest>("key { job_id: 'j' worker: 8 } release: '0.3.0'"));
  Report("j", 8, "ready: true");
  ReportSettled();
  EXPECT_EQ(Members("j"), members);
  EXPECT_TRUE(generation().hold());
}

TEST_F(ShardingTest, RunningOutOfMemoryInAHandOverCountsOnlyThoseWhoStay) {
  Start(kSharded);
  Leave(3);
  Break("OUT_OF_MEMORY");
  EXPECT_EQ(job("j").memory_floor(), 4);
  EXPECT_THAT(generation().handing_over(), IsEmpty());
  EXPECT_TRUE(generation().hold());
}

TEST_F(ShardingTest, APauseKeepsTheLeaversUntilTheStateIsSaved) {
  Start(kSharded);
  Leave(3);
  Do(FromText<v1::PauseJobRequest>("job: 'j'"));
  ReportSettled();
  EXPECT_THAT(Members("j"), SizeIs(4));
  EXPECT_TRUE(generation().hold());
  Settle();
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_PAUSED);
}

}  // namespace
}  // namespace ballast
