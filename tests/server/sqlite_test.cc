#include "common/proto.h"
#include "server/sqlite/journal.h"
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

TEST(Telemetry, LogsThatAreSentAgainAreStoredOnce) {
  const TempFolder folder;
  const auto database = Must(Database::Open(folder / "db"));
  Telemetry telemetry(*database);
  for (const std::string data : {R"(a\n\n)", R"(a\n\nb\r\n)"}) {
    Must(telemetry.AppendLogs(
        FromText<v1::AppendLogsRequest>("chunks { key { job_id: 'j' } data: '" + data + "' }")));
  }
  std::string all;
  for (const v1::LogLine& line : Must(telemetry.Logs("j", std::nullopt, 0, 10)))
    all += line.text() + "|";
  EXPECT_EQ(all, "a||b|");
}

}  // namespace
}  // namespace ballast
