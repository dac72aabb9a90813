// What the core does when workers ask for their job to go back.

#include <absl/strings/str_format.h>

#include "tests/support/core_fixture.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class RollbackTest : public CoreTest {
 protected:
  // The job "j" keeps one checkpoint, and trains on the 6 slots that there are.
  void Start(const std::string& training = "") {
    AddNode("a", 6);
    Queue("j",
          absl::StrFormat("workers { max: 6 } checkpoint { keep: 1 } training { %s }", training));
    Settle();
  }

  void Save(int64_t step, int64_t verified) {
    Must(Commit("j", Members("j")[0], step, absl::StrCat("verified_step: ", verified)));
  }

  // Every member tells, and only the first is heard.
  void Ask(const std::string& cause, int64_t step, int64_t good_step) {
    const std::vector<int> members = Members("j");
    for (const int id : members) {
      const absl::Status status = Try(FromText<v1::ReportWorkerRequest>(absl::StrFormat(
          "key { job_id: 'j' worker: %d } notices { number: 1 message: 'why' rollback { cause: "
          "ROLLBACK_CAUSE_%s step: %d good_step: %d faulty_workers: [%s] } }",
          id, cause, step, good_step, cause == "FAULTY_SLOT" ? absl::StrCat(members[1]) : "")));
      EXPECT_EQ(status.ok(), id == members[0]);
    }
    Settle();
  }

  std::vector<int64_t> Kept() const {
    std::vector<int64_t> steps;
    for (const v1::Checkpoint& each : job("j").checkpoints()) steps.push_back(each.step());
    return steps;
  }
};

TEST_F(RollbackTest, ACheckpointFromBeforeTheLastAuditStays) {
  Start();
  Save(10, 2);
  Save(20, 2);
  EXPECT_THAT(Kept(), ElementsAre(20));
  Save(30, 25);
  Save(40, 25);
  EXPECT_THAT(Kept(), ElementsAre(20, 40));
  Save(50, 50);
  EXPECT_THAT(Kept(), ElementsAre(50));
}

TEST_F(RollbackTest, WithNoAuditsNoMoreStayThanWereAskedFor) {
  Start("audit_every_steps: 0");
  Save(10, 0);
  Save(20, 0);
  EXPECT_THAT(Kept(), ElementsAre(20));
}

TEST_F(RollbackTest, AFaultySlotCostsTheCheckpointsSinceItsLastAuditAndNoRestart) {
  Start();
  Save(10, 10);
  Save(20, 15);
  const int64_t before = job("j").generation().number();
  Ask("FAULTY_SLOT", 25, 15);
  EXPECT_THAT(Kept(), ElementsAre(10));
  EXPECT_THAT(Members("j"), ElementsAre(6, 7, 8, 9, 10));
  EXPECT_GT(job("j").generation().adopt_from(), before);
  EXPECT_EQ(job("j").failures(), 0);
  EXPECT_THAT(cluster_.node("a")->withdrawn(), SizeIs(1));
}

TEST_F(RollbackTest, AJobThatBeganFromACheckpointInDoubtLosesItsPromise) {
  Start();
  Save(10, 10);
  Save(20, 15);
  const JobRecord parent = job("j");
  for (const v1::Checkpoint& start : parent.checkpoints()) {
    Submit fork{.id = absl::StrCat("f", start.step())};
    v1::Origin& origin = *fork.request.mutable_origin();
    *origin.mutable_checkpoint() = start;
    *origin.mutable_spec() = job("j").spec();
    *origin.mutable_spec()->mutable_training() = job("j").training();
    *fork.request.mutable_spec() = origin.spec();
    Do(fork);
  }
  Ask("FAULTY_SLOT", 25, 15);
  EXPECT_THAT(job("f10").same_bits_ended_by(), IsEmpty());
  EXPECT_THAT(job("f20").same_bits_ended_by(), ElementsAre(HasSubstr("in doubt")));
}

TEST_F(RollbackTest, AJobThatBlamesSlotAfterSlotFails) {
  Start();
  for (int i = 0; i < 4; ++i) Ask("FAULTY_SLOT", 2, 0);
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(cluster_.node("a")->withdrawn(), SizeIs(3));
}

TEST_F(RollbackTest, ADifferenceFailsTheJobOnlyIfItComesBack) {
  Start();
  Save(10, 2);
  Ask("DIFFERENCE", 15, 15);
  EXPECT_THAT(Kept(), ElementsAre(10));
  Ask("DIFFERENCE", 18, 18);
  Save(20, 12);
  Ask("DIFFERENCE", 21, 21);
  EXPECT_EQ(job("j").state(), v1::JOB_STATE_RUNNING);
  Ask("DIFFERENCE", 21, 21);
  EXPECT_THAT(Message("j"), HasSubstr("why. That came back"));
  EXPECT_THAT(Kept(), ElementsAre(10, 20));
}

TEST_F(RollbackTest, ItNeverGoesBackPastAChangeOfSettings) {
  Start("on_loss_spike: LOSS_SPIKE_POLICY_ROLLBACK");
  Do(FromText<v1::PauseJobRequest>("job: 'j'"));
  Settle();
  auto resume = FromText<v1::ResumeJobRequest>("job: 'j'");
  *resume.mutable_spec() = job("j").spec();
  resume.mutable_spec()->mutable_training()->set_seed(7);
  Do(resume);
  Settle();
  Save(12, 0);
  Save(14, 0);
  Ask("FAULTY_SLOT", 15, 0);
  EXPECT_THAT(Kept(), ElementsAre(10));
  Ask("LOSS_SPIKE", 15, 5);
  EXPECT_THAT(Kept(), ElementsAre(10));
  EXPECT_EQ(job("j").training().skip_steps(0).first(), 11);
  EXPECT_THAT(job("j").same_bits_ended_by(1), HasSubstr("could not go back past step 10"));
}

TEST_F(RollbackTest, AJobFromBeforeAuditsKeepsItsNewestCheckpoint) {
  Start();
  Save(10, 0);
  Change change;
  (change.jobs["j"] = job("j")).clear_trusted_step();
  cluster_.Apply(change);
  Ask("FAULTY_SLOT", 12, 0);
  EXPECT_THAT(Kept(), ElementsAre(10));
}

TEST_F(RollbackTest, WithNoCheckpointThatIsOldEnoughItStartsOver) {
  Start("on_loss_spike: LOSS_SPIKE_POLICY_ROLLBACK");
  Save(8, 8);
  Ask("LOSS_SPIKE", 12, 2);
  EXPECT_THAT(Kept(), IsEmpty());
  EXPECT_EQ(job("j").generation().training().skip_steps(0).last(), 12);
  EXPECT_THAT(job("j").same_bits_ended_by(), IsEmpty());
}

}  // namespace
}  // namespace ballast
