// Scheduling under a token's max_slots.

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::SizeIs;

class CapsTest : public CoreTest {
 protected:
  CapsTest() { AddNode("a", 16); }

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

}  // namespace
}  // namespace ballast
