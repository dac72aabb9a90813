#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <future>
#include <set>

#include "worker/engine/device/fingerprint.h"
#include "worker/engine/session/pace.h"
#include "worker/interface/cancellation.h"
#include "worker/runtime/outbox.h"
#include "worker/runtime/save_timer.h"

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

void AddStep(Outbox& outbox, int64_t step) {
  v1::Point point;
  point.set_step(step);
  outbox.Add(point);
}

std::vector<int64_t> Send(Outbox& outbox, int64_t recorded_step) {
  v1::ReportWorkerRequest report;
  outbox.Fill(report);
  v1::ReportWorkerResponse response;
  response.set_recorded_step(recorded_step);
  outbox.Acknowledge(report, response);
  std::vector<int64_t> steps;
  for (const v1::Point& point : report.points()) steps.push_back(point.step());
  return steps;
}

TEST(Outbox, AFollowerKeepsWhatTheLeaderHasNotDelivered) {
  Outbox outbox;
  for (int step = 1; step <= 5; ++step) AddStep(outbox, step);
  EXPECT_THAT(Send(outbox, 3), IsEmpty());
  outbox.Flush();
  EXPECT_TRUE(outbox.urgent());
  EXPECT_THAT(Send(outbox, 5), ElementsAre(3, 4, 5));
  EXPECT_FALSE(outbox.urgent());
}

TEST(Outbox, AReportThatIsLostIsSentAgain) {
  Outbox outbox;
  outbox.set_leader(true);
  AddStep(outbox, 1);
  v1::ReportWorkerRequest lost;
  outbox.Fill(lost);
  AddStep(outbox, 2);
  EXPECT_THAT(Send(outbox, 2), ElementsAre(1, 2));
  EXPECT_THAT(Send(outbox, 2), IsEmpty());
}

TEST(Outbox, SaysWhichStepsItHadNoRoomFor) {
  Outbox outbox(/*capacity=*/6);  // Each of these points takes two bytes.
  outbox.set_leader(true);
  for (int step = 1; step <= 5; ++step) AddStep(outbox, step);
  v1::Manifest manifest;
  outbox.CopyUnsent(manifest);
  EXPECT_EQ(manifest.first_unsent_step(), 1);
  EXPECT_EQ(manifest.unsent_points(0).step(), 3);
  EXPECT_THAT(Send(outbox, 5), ElementsAre(3, 4, 5));
  v1::ReportWorkerRequest report;
  outbox.Fill(report);
  EXPECT_THAT(report.notices(0).message(), testing::HasSubstr("steps 1 to 2 were lost"));
}

// As cudaEventQuery can, behind a collective that only the abort will end.
TEST(Cancellation, IsNotHeldUpByAPolledConditionThatBlocks) {
  Cancellation cancellation;
  std::future<void> cancelled;
  bool got_through = false;
  const auto blocking = [&] {
    cancelled = std::async(std::launch::async, [&] { cancellation.Cancel("a peer died"); });
    got_through = cancelled.wait_for(std::chrono::seconds(20)) == std::future_status::ready;
    return true;
  };
  EXPECT_THROW(cancellation.Await(blocking, std::chrono::milliseconds(1)), GroupBroken);
  EXPECT_TRUE(got_through);
}

TEST(Fingerprint, FollowsEveryBitAndTheOrderButNotTheStrides) {
  const at::Tensor values = at::arange(70'001 * 3, at::kFloat).view({-1, 3});
  std::set<uint64_t> seen = {Fingerprint(values)};
  EXPECT_TRUE(seen.contains(Fingerprint(values.t().contiguous().t())));
  for (int bit = 0; bit < 32; ++bit) {
    for (const std::vector<int>& words : {std::vector{0}, {210'002}, {0, 1}, {0, 512}}) {
      const at::Tensor changed = values.clone();
      for (const int word : words) static_cast<uint32_t*>(changed.data_ptr())[word] ^= 1U << bit;
      EXPECT_TRUE(seen.insert(Fingerprint(changed)).second) << "bit " << bit;
    }
  }
  for (const int shift : {1, 512}) {
    EXPECT_TRUE(seen.insert(Fingerprint(values.view(-1).roll(shift))).second);
  }
}

TEST(SaveTimer, ByDefaultSavesCostUnderOnePercent) {
  const absl::Time start = absl::UnixEpoch();
  SaveTimer timer({}, start);
  EXPECT_FALSE(timer.IsDueAfter(1000, start + absl::Minutes(4)));
  EXPECT_TRUE(timer.IsDueAfter(1001, start + absl::Minutes(5)));
  timer.Began(start);
  timer.Stalled(absl::Seconds(30));
  EXPECT_FALSE(timer.IsDueAfter(1002, start + absl::Minutes(49)));
  EXPECT_TRUE(timer.IsDueAfter(1003, start + absl::Minutes(50)));
}

TEST(Pace, ReportsASteadyStragglerOnceAndAPassingOneNever) {
  Pace pace;
  std::vector<int> reported;
  for (int step = 0; step < 200; ++step) {
    const bool steady = step >= 100;
    const double slow = steady || step % 10 != 0 ? 3 : 1;
    if (const auto straggler = pace.AddStep(1, {1, 1, slow})) {
      reported.push_back(straggler->rank);
      EXPECT_TRUE(steady);
    }
  }
  EXPECT_THAT(reported, ElementsAre(2));
}

}  // namespace
}  // namespace ballast
