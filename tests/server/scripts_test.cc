// The core's rules for plain scripts.

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::ElementsAre;

using ScriptsTest = CoreTest;

TEST_F(ScriptsTest, ARestartedCoordinatorLeavesAScriptWithAFinishedRankAlone) {
  AddNode("a", 2);
  Queue("j", "launch: LAUNCH_TORCHRUN workers { min: 2 }");
  Settle();
  Exit("j", 1, "");
  Do(Restart{});
  Settle();
  ASSERT_THAT(Members("j"), ElementsAre(0));
  Exit("j", 0, "");
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job("j").generation().number(), 1);
}

TEST_F(ScriptsTest, AScriptInheritsNothingFromTheGenerationsOfAnEarlierProgram) {
  AddNode("a", 2);
  Queue("j", "workers { min: 1 max: 2 }");
  Settle();
  Exit("j", 1, "signal: 9");
  ASSERT_TRUE(job("j").generation().recovery());
  Do(FromText<v1::CancelJobRequest>("job: 'j'"));
  Settle();
  Do(FromText<v1::ResumeJobRequest>(
      "job: 'j' spec { name: 'j' command: 'y' launch: LAUNCH_TORCHRUN workers { min: 2 } "
      "max_restarts: 0 }"));
  Settle();
  Exit("j", 2, "");
  Exit("j", 3, "code: 1");
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
}

}  // namespace
}  // namespace ballast
