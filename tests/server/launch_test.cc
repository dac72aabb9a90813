#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>

#include "common/parallel.h"
#include "common/proto.h"
#include "server/launch/election.h"
#include "server/launch/run_views.h"
#include "server/launch/run_writer.h"
#include "server/launch/slurm.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

using testing::HasSubstr;
using testing::Optional;

class RunTest : public testing::Test {
 protected:
  // It does not renew by itself while a test runs.
  static Lease LeaseOf(const std::string& node) {
    return FromText<Lease>("id: '" + node + "' node: '" + node + "' timeout_seconds: 36000");
  }

  RunEntry Newest() const {
    RunEntry entry;
    Must(directory.Refresh(entry));
    return entry;
  }

  std::unique_ptr<RunWriter> Claim(const std::string& node) const {
    return Must(RunWriter::Claim(directory, Newest(), LeaseOf(node)));
  }

  static Change Saying(const std::string& message) {
    Change change;
    change.jobs["j"].set_id("j");
    change.events.emplace_back().event.set_message(message);
    return change;
  }

  std::vector<std::string> Said() const {
    std::vector<std::string> messages;
    const v1::ListEventsResponse all = Must(RunReader(directory.uri()).Events());
    for (const v1::Event& event : all.events()) messages.push_back(event.message().substr(0, 8));
    return messages;
  }

  const TempFolder folder;
  const RunDirectory directory{folder / "run"};
};

TEST_F(RunTest, OneOfManyWinsEachTakeover) {
  for (int round = 0; round < 20; ++round) {
    const RunEntry newest = Newest();
    std::atomic<int> winners = 0;
    Must(ParallelFor(6, 6, [&](int, int64_t node) {
      const absl::Status status =
          RunWriter::Claim(directory, newest, LeaseOf(std::to_string(node))).status();
      if (status.ok()) ++winners;
      return absl::IsAborted(status) ? absl::OkStatus() : status;
    }));
    ASSERT_EQ(winners, 1);
  }
}

TEST_F(RunTest, AReplacedCoordinatorWritesNothingEvenIfItsNextNumberIsFreeAgain) {
  for (const int commits : {0, 30}) {
    const std::unique_ptr<RunWriter> asleep = Claim("a");
    Must(asleep->Commit(Saying("before")));
    const std::unique_ptr<RunWriter> next = Claim("b");
    for (int i = 0; i < commits; ++i) Must(next->Commit(Saying("b")));
    const std::vector<std::string> said = Said();
    EXPECT_FALSE(asleep->Commit(Saying("stale")).ok());
    EXPECT_FALSE(asleep->Release().ok());
    EXPECT_EQ(Said(), said);
    Must(next->Commit(Saying("b")));
  }
}

TEST_F(RunTest, AReplacedCoordinatorCannotSpoilASegment) {
  const std::unique_ptr<RunWriter> asleep = Claim("a");
  Must(asleep->Commit(Saying("a full" + std::string(200'000, ' '))));
  const std::unique_ptr<RunWriter> next = Claim("b");
  Must(next->Commit(Saying("b")));
  EXPECT_FALSE(asleep->Commit(Saying("stale")).ok());
  EXPECT_EQ(Newest().state.events().next_segment(), 1);
  EXPECT_THAT(Said(), testing::ElementsAre("a full  ", "b"));
}

TEST_F(RunTest, ACoordinatorDoesNotWriteIntoADirectoryThatWasEmptied) {
  const std::unique_ptr<RunWriter> writer = Claim("a");
  std::filesystem::remove_all(folder / "run/ballast-state");
  EXPECT_THAT(writer->Commit(Saying("late")).message(), HasSubstr("has been deleted"));
  EXPECT_EQ(Newest().number, 0);
}

class ElectionTest : public RunTest {
 protected:
  // With `in_touch`, the node's agent has just had an answer.
  std::optional<std::string> Look(const std::string& node, bool in_touch) {
    if (in_touch) contacts[node] = now;
    Election& election = elections.try_emplace(node, directory, node).first->second;
    return election.Observe(entry, contacts[node], now);
  }

  void Pass(absl::Duration time, bool renewed) {
    now += time;
    if (!renewed) return;
    ++entry.number;
    *entry.state.mutable_lease()->mutable_renew_time() = ToTimestamp(now);
  }

  RunEntry entry{1, FromText<RunState>(R"(
      lease { id: 'x' node: 'a' timeout_seconds: 10 }
      nodes { key: 'a' } nodes { key: 'b' } nodes { key: 'c' })")};
  absl::Time now = absl::FromUnixSeconds(1'000'000);
  std::map<std::string, absl::Time> contacts;
  std::map<std::string, Election> elections;
};

TEST_F(ElectionTest, ALeaseRunsOutOnlyWhileItIsWatched) {
  EXPECT_EQ(Look("b", false), std::nullopt);
  Pass(absl::Hours(1), /*renewed=*/false);
  for (int look = 0; look < 4; ++look, Pass(absl::Seconds(2), /*renewed=*/false)) {
    EXPECT_EQ(Look("b", false), std::nullopt);
  }
  EXPECT_THAT(Look("b", false), Optional(HasSubstr("a has not renewed")));
}

TEST_F(ElectionTest, OnlyMostNodesTakeOverFromALiveCoordinatorThatTheyHaveReachedBefore) {
  for (int look = 0; look < 10; ++look, Pass(absl::Seconds(2), /*renewed=*/true)) {
    EXPECT_EQ(Look("b", false), std::nullopt);
    EXPECT_EQ(Look("c", false), std::nullopt);
  }
  for (int look = 0; look < 10; ++look, Pass(absl::Seconds(2), /*renewed=*/true)) {
    EXPECT_EQ(Look("b", look == 0), std::nullopt);
    EXPECT_EQ(Look("c", true), std::nullopt);
  }
  Pass(absl::Seconds(4), /*renewed=*/true);
  EXPECT_THAT(Look("c", false), Optional(HasSubstr("most nodes cannot reach a")));
}

TEST_F(ElectionTest, ANodeThatWasCutOffLetsTheOthersTakeAFreeLeaseFirst) {
  for (int look = 0; look < 5; ++look, Pass(absl::Seconds(2), /*renewed=*/true)) {
    Look("b", look == 0);
    Look("c", true);
  }
  entry.state.mutable_lease()->set_released(true);
  EXPECT_EQ(Look("c", false), "");
  for (int look = 0; look < 5; ++look, Pass(absl::Seconds(2), /*renewed=*/false)) {
    EXPECT_EQ(Look("b", false), std::nullopt);
  }
  EXPECT_EQ(Look("b", false), "");
}

TEST(TimeToSaveTest, FollowsTheSavesAndTheSteps) {
  const auto time = [](const std::string& state, absl::Duration length = absl::Hours(4)) {
    return absl::ToInt64Seconds(TimeToSave(FromText<RunState>(state), length));
  };
  EXPECT_EQ(time(""), 320);
  EXPECT_EQ(time("", absl::Minutes(1)), 30);
  EXPECT_EQ(time("job { save_seconds: 1 }"), 23);
  EXPECT_EQ(time("job { save_seconds: 200 training { global_batch: 60 } } "
                 "progress { samples_per_second: 2 }"),
            680);
  EXPECT_EQ(time("job { spec { launch: LAUNCH_TORCHRUN timeouts { stop_seconds: 90 } } }"), 110);
}

}  // namespace
}  // namespace ballast
