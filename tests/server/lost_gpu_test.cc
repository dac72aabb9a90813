// Scheduling around a node on which NCCL cannot start.

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class LostGpuTest : public CoreTest {
 protected:
  static constexpr char kGpus[] =
      "slots { id: '0' device: DEVICE_GPU model: 'A' } "
      "slots { id: '1' device: DEVICE_GPU model: 'A' } "
      "slots { id: '2' device: DEVICE_GPU model: 'A' } ";

  LostGpuTest() { AddNode("a", kGpus); }

  void LoseGpu() { AddNode("a", absl::StrCat(kGpus, "nccl_fault: 'GPU 3 is lost'")); }
};

TEST_F(LostGpuTest, AJobKeepsItsWorkersThereAndGrowsElsewhere) {
  Queue("j", "workers { min: 1 max: 2 } training { replicas: 4 }");
  Settle();
  LoseGpu();
  Do(FromText<v1::ResizeJobRequest>("job: 'j' workers { min: 1 max: 4 }"));
  Settle();
  EXPECT_THAT(Members("j"), ElementsAre(0, 1));
  AddNode("b", kGpus);
  Settle();
  ASSERT_THAT(Members("j"), ElementsAre(0, 1, 2, 3));
  for (const int id : {2, 3}) EXPECT_EQ(FindWorker(job("j"), id)->node(), "b");
}

TEST_F(LostGpuTest, NobodyIsEvictedForSlotsThatCouldNotBeUsed) {
  Queue("low", "workers { min: 3 }");
  Settle();
  LoseGpu();
  Queue("high", "workers { min: 2 } priority: 1");
  Settle();
  EXPECT_THAT(Members("low"), ElementsAre(0, 1, 2));
  EXPECT_THAT(Message("high"), HasSubstr("NCCL cannot start on a: GPU 3 is lost"));
}

TEST_F(LostGpuTest, WorkersThatHaveNotConnectedYetLeaveAtNoCost) {
  Queue("j", "workers { min: 2 }");
  Do(Tick{});
  LoseGpu();
  Settle();
  EXPECT_THAT(job("j").workers(), IsEmpty());
  EXPECT_EQ(job("j").failures(), 0);
}

TEST_F(LostGpuTest, ALoneWorkerOrAScriptThereDoesNotGrow) {
  Queue("lone", "training { replicas: 4 }");
  Queue("script", "launch: LAUNCH_TORCHRUN workers { min: 1 max: 4 }");
  Settle();
  LoseGpu();
  Do(FromText<v1::ResizeJobRequest>("job: 'lone' workers { min: 1 max: 4 }"));
  AddNode("b", kGpus);
  Settle();
  EXPECT_THAT(Members("lone"), ElementsAre(0));
  EXPECT_THAT(Members("script"), ElementsAre(0, 1));
}

}  // namespace
}  // namespace ballast
