// Scheduling under a token's max_slots.

#include <ctime>

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

class CapsTest : public CoreTest {
 protected:
  CapsTest() { AddNode("a", 16); }

  void Cancel(const std::string& id) {
    Do(FromText<v1::CancelJobRequest>("job: '" + id + "'"));
    Settle();
  }

  void RunOutOfMemory(const std::string& id) {
    Report(id, Members(id).front(),
           absl::StrCat("break_kind: BREAK_KIND_OUT_OF_MEMORY break_cause: 'out of memory' ",
                        "broken_generation: ", job(id).generation().number()));
  }
};

TEST_F(CapsTest, AJobThatRunsOutOfMemoryAtTheCapFails) {
  Cap("ann", 4);
  Queue("j", "workers { min: 1 max: 8 }", "ann");
  Settle();
  ASSERT_THAT(Members("j"), SizeIs(4));
  RunOutOfMemory("j");
  Settle();
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(Message("j"), AllOf(HasSubstr("out of memory"), HasSubstr("at most 4 slots"),
                                  HasSubstr("training.accumulation")));
}

TEST_F(CapsTest, ResumingWithAMemoryFloorOverTheCapNamesTheCause) {
  Cap("ann", 8);
  Queue("j", "workers { min: 1 max: 4 } training { replicas: 8 }", "ann");
  Settle();
  Do(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 1 max: 8 }"));
  RunOutOfMemory("j");
  Settle();
  ASSERT_EQ(job("j").memory_floor(), 8);
  Do(FromText<v1::PauseJobRequest>("job: 'j'"));
  Settle();
  Cap("ann", 4);
  EXPECT_THAT(ErrorOf(Try(FromText<v1::ResumeJobRequest>("job: 'j'"))),
              AllOf(HasSubstr("out of memory on fewer than 8 workers"),
                    HasSubstr("at most 4 slots"), HasSubstr("training.accumulation")));
}

TEST_F(CapsTest, AJobOverALoweredCapSavesAndFailsAndTheOthersFitUnderIt) {
  Cap("ann", 12);
  Queue("large", "workers { min: 6 }", "ann");
  Queue("small", "workers { min: 1 max: 6 }", "ann");
  Settle();
  Cap("ann", 3);
  Settle();
  EXPECT_EQ(job("large").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(job("large").checkpoints(), SizeIs(1));
  EXPECT_THAT(Message("large"), AllOf(HasSubstr("at most 3 slots"), HasSubstr("workers.min")));
  EXPECT_THAT(Members("small"), ElementsAre(0, 1, 2));
}

TEST_F(CapsTest, ALargeJobDoesNotStarveBehindItsOwnersLaterJobs) {
  Cap("ann", 8);
  Queue("first", "workers { min: 4 }", "ann");
  Queue("large", "workers { min: 8 }", "ann");
  Queue("later", "workers { min: 4 }", "ann");
  Settle();
  ASSERT_THAT(Members("later"), SizeIs(4));
  EXPECT_THAT(Message("large"), HasSubstr("ann's token has left"));
  Cancel("first");
  EXPECT_THAT(Members("large"), SizeIs(8));
  EXPECT_THAT(Message("later"), HasSubstr("ann's token has left"));
  EXPECT_THAT(job("later").checkpoints(), SizeIs(1));
}

TEST_F(CapsTest, AHigherPriorityEvictsItsOwnersJobsAndNobodyElses) {
  Cap("ann", 8);
  Queue("low", "workers { min: 4 }", "ann");
  Queue("other", "workers { min: 8 }", "bob");
  Settle();
  Queue("high", "workers { min: 8 } priority: 1", "ann");
  Settle();
  EXPECT_THAT(Members("high"), SizeIs(8));
  EXPECT_THAT(Members("low"), SizeIs(0));
  EXPECT_EQ(job("other").generation().number(), 1);
}

TEST_F(CapsTest, AJobThatCannotStartShrinksNobody) {
  Cap("ann", 8);
  Queue("other", "workers { min: 12 }", "bob");
  Queue("elastic", "workers { min: 1 max: 4 }", "ann");
  Queue("blocked", "workers { min: 6 }", "ann");
  Settle();
  EXPECT_THAT(Members("elastic"), SizeIs(4));
  EXPECT_THAT(Message("blocked"), HasSubstr("held by jobs that are ahead"));
}

TEST_F(CapsTest, ElasticJobsShareACapFairly) {
  Cap("ann", 8);
  for (const char* id : {"one", "two"}) {
    Queue(id, "workers { min: 1 max: 8 }", "ann");
    Settle();
  }
  EXPECT_THAT(Members("one"), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(Members("two"), SizeIs(4));
}

TEST_F(CapsTest, OneCapCoversEveryKindOfSlot) {
  AddNode("g", "slots { id: '0' device: DEVICE_GPU } slots { id: '1' device: DEVICE_GPU }");
  Cap("ann", 4);
  Queue("cpu", "workers { min: 1 max: 4 } device: DEVICE_CPU", "ann");
  Settle();
  Queue("gpu", "workers { min: 1 max: 2 } device: DEVICE_GPU", "ann");
  Settle();
  EXPECT_THAT(Members("cpu"), SizeIs(2));
  EXPECT_THAT(Members("gpu"), SizeIs(2));
}

TEST_F(CapsTest, AScriptStartsOnceOnAllThatTheCapWillGiveIt) {
  Cap("ann", 6);
  Queue("old", "workers { min: 4 }", "ann");
  Settle();
  Do(FromText<v1::CancelJobRequest>("job: 'old'"));
  Queue("script", "launch: LAUNCH_TORCHRUN workers { min: 1 max: 8 }", "ann");
  Settle();
  EXPECT_THAT(Members("script"), SizeIs(6));
  EXPECT_EQ(job("script").generation().number(), 1);
}

TEST_F(CapsTest, APassDoesNotReadALongQueue) {
  Cap("ann", 8);
  for (int i = 0; i < 100'000; ++i) Queue(absl::StrCat("j", i), "", "ann");
  Do(Tick{});
  ASSERT_THAT(Message("j99999"), HasSubstr("ann's token has left"));
  // Processor time, against that of a pass that reads every job.
  const auto time_of = [&](int passes) {
    const std::clock_t start = std::clock();
    for (int i = 0; i < passes; ++i) Do(Tick{});
    return std::clock() - start;
  };
  Do(FromText<v1::CancelJobRequest>("job: 'j0'"));
  Exit("j0", 0, "");
  const std::clock_t usual = time_of(100);
  EXPECT_THAT(job("j8").workers(), SizeIs(1));
  Do(FromText<v1::DrainNodeRequest>("node: 'a'"));
  EXPECT_LT(usual, time_of(1));
  EXPECT_THAT(Message("j99999"), HasSubstr("no node is ready"));
}

}  // namespace
}  // namespace ballast
