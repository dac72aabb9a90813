#include <random>

#include "common/proto.h"
#include "server/sqlite/journal.h"
#include "server/sqlite/logs.h"
#include "server/sqlite/telemetry.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

using testing::HasSubstr;

constexpr auto kSynced = Database::Durability::kPowerCut;

Change ChangeOfJob(const std::string& id) {
  Change change;
  change.jobs[id] = FromText<JobRecord>("spec { name: \"'); DROP TABLE jobs; --\" }");
  change.events.push_back({id, FromText<v1::Event>("message: 'hello'")});
  return change;
}

TEST(Journal, WhatWasCommittedIsThereAfterReopening) {
  const TempFolder folder;
  const Change change = ChangeOfJob("j");
  Must(Journal(*Must(Database::Open(folder / "db"))).Commit(change));
  const auto database = Must(Database::Open(folder / "db"));
  Journal journal(*database);
  EXPECT_EQ(CanonicalBytes(Must(journal.Load()).jobs.at("j")), CanonicalBytes(change.jobs.at("j")));
  EXPECT_EQ(Must(journal.Events("j", 0, 10)).at(0).message(), "hello");
}

TEST(Journal, AChangeThatFailsLeavesNothing) {
  const TempFolder folder;
  const auto database = Must(Database::Open(folder / "db"));
  Must(database->Transact(kSynced, [](Transaction& sql) {
    return sql.RunScript(
        "CREATE TRIGGER fail BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'injected'); END");
  }));
  Journal journal(*database);
  EXPECT_THAT(ErrorOf(journal.Commit(ChangeOfJob("j"))), HasSubstr("injected"));
  EXPECT_TRUE(Must(journal.Load()).jobs.empty());
}

TEST(Database, RefusesASecondCoordinatorAndANewerSchema) {
  const TempFolder folder;
  {
    const auto database = Must(Database::Open(folder / "db"));
    EXPECT_THAT(ErrorOf(Database::Open(folder / "db").status()), HasSubstr("another coordinator"));
    Must(database->Transact(
        kSynced, [](Transaction& sql) { return sql.RunScript("PRAGMA user_version = 99"); }));
  }
  EXPECT_THAT(ErrorOf(Database::Open(folder / "db").status()), HasSubstr("schema version 99"));
}

TEST(Telemetry, StepsThatAreRedoneReplaceTheirMetrics) {
  const TempFolder folder;
  const auto database = Must(Database::Open(folder / "db"));
  Telemetry telemetry(*database);
  const auto record = [&](const std::string& text) {
    return Must(telemetry.Record(FromText<v1::ReportWorkerRequest>("key { job_id: 'j' } " + text)));
  };
  record(
      "points { step: 1 } points { step: 2 workers: 4 } points { step: 3 } standing { step: 3 }");
  EXPECT_EQ(record("standing { step: 2 }"), 3);
  EXPECT_EQ(record("rewound_to: 1 points { step: 2 workers: 1 } standing { step: 2 }"), 2);
  record("points { step: 2 values { key: 'eval' value: 5 } }");
  const std::vector<v1::Point> points = Must(telemetry.Points("j", -1, 10));
  ASSERT_EQ(points.size(), 2);
  EXPECT_EQ(points[1].workers(), 1);
  EXPECT_EQ(points[1].values().at("eval"), 5);
}

// The oracle is the list of values itself.
TEST(Telemetry, SpansKeepTheExtremesOfEveryRangeThroughRewinds) {
  const TempFolder folder;
  const auto database = Must(Database::Open(folder / "db"));
  Telemetry telemetry(*database);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<double> values = {0};
  for (int round = 0; round < 40; ++round) {
    auto report = FromText<v1::ReportWorkerRequest>("key { job_id: 'j' }");
    if (round % 4 == 3) {
      values.resize(values.size() - (random() % std::min<size_t>(values.size(), 1500)));
      report.set_rewound_to(std::ssize(values) - 1);
    }
    for (size_t count = 1 + (random() % 2500); count > 0; --count) {
      v1::Point& point = *report.add_points();
      point.set_step(std::ssize(values));
      (*point.mutable_values())["loss"] = values.emplace_back(random());
    }
    Must(telemetry.Record(report));
    for (const int count : {1, 30, 1000}) {
      int64_t next = 1;
      const std::vector<Span> spans = Must(telemetry.Spans("j", 0, std::ssize(values) - 1, count));
      ASSERT_LE(spans.size(), count + 1);
      for (const Span& span : spans) {
        ASSERT_EQ(span.first_step(), std::exchange(next, span.last_step() + 1));
        ASSERT_LE(next, values.size());
        const auto [low, high] =
            std::minmax_element(values.begin() + span.first_step(), values.begin() + next);
        ASSERT_EQ(span.values().at("loss").min(), *low);
        ASSERT_EQ(values[span.values().at("loss").max_step()], *high);
      }
      ASSERT_EQ(next, values.size());
    }
  }
}

TEST(Logs, LinesThatAreSentAgainAreStoredOnce) {
  const TempFolder folder;
  const auto database = Must(Database::Open(folder / "db"));
  Logs logs(*database, 1 << 20);
  for (const std::string data : {R"(a\n\n)", R"(a\n\nb\r\n)"}) {
    Must(logs.Append(FromText<v1::LogChunk>("key { job_id: 'j' } data: '" + data + "'")));
  }
  std::string all;
  for (const v1::LogLine& line : Must(logs.Lines("j", {}, 0, 10))) all += line.text() + "|";
  EXPECT_EQ(all, "a||b|");
}

}  // namespace
}  // namespace ballast
