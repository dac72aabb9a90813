#include "worker/engine/audit/verdict.h"

#include <gmock/gmock.h>

#include <string>

namespace ballast {
namespace {

using Kind = Verdict::Kind;
using testing::ElementsAre;

constexpr AuditHistory kTried{.has_passed = true, .has_passed_with_peers = true};

// A letter is a result. Worker 0 is the main one, and hosts the replica. Worker 1 has computed it.
Dispute DisputeOf(const std::string& first_two, const std::vector<std::string>& reruns,
                  AuditHistory history = kTried) {
  Dispute dispute{.mismatched = std::vector<bool>(reruns.size()),
                  .original = static_cast<uint64_t>(first_two[0]),
                  .recomputed = static_cast<uint64_t>(first_two[1])};
  dispute.mismatched[0] = true;
  for (const std::string& each : reruns) {
    dispute.reruns.push_back({.results = {each.begin(), each.end()},
                              .as_new_worker = static_cast<uint64_t>(each[0]),
                              .history = history,
                              .is_main = dispute.reruns.empty()});
  }
  return dispute;
}

MATCHER_P2(Is, kind, culprits, "") {
  return arg.kind == kind && testing::Value(arg.culprits, culprits);
}

MATCHER(EndsThePromise, "") { return arg.kind == Kind::kNotDeterministic && arg.culprits.empty(); }

TEST(Verdict, AMinorityThatIsOftenWrongHasAFaultySlot) {
  EXPECT_THAT(Judge(DisputeOf("ba", {"bbbb", "aaaa", "aaaa"})),
              Is(Kind::kFaultySlot, ElementsAre(0)));
  EXPECT_THAT(Judge(DisputeOf("ab", {"aaaa", "baca", "aaaa"})),
              Is(Kind::kFaultySlot, ElementsAre(1)));
  EXPECT_THAT(Judge(DisputeOf("ab", {"aa", "bb", "aa", "cd", "aa"})),
              Is(Kind::kFaultySlot, ElementsAre(1, 3)));
  EXPECT_THAT(Judge(DisputeOf("ab", {"aaaa", "bcde"})), Is(Kind::kFaultySlot, ElementsAre(1)));
}

TEST(Verdict, WhatAProgramCouldHaveDoneBlamesNoSlot) {
  EXPECT_THAT(Judge(DisputeOf("ab", {"cd", "ef", "gh"})), EndsThePromise());
  EXPECT_THAT(Judge(DisputeOf("ab", {"cd"})), EndsThePromise());
  // A rare random choice.
  EXPECT_THAT(Judge(DisputeOf("ab", {"aaaa", "aaba", "aaaa"})), EndsThePromise());
  // Something under is_main.
  EXPECT_THAT(Judge(DisputeOf("ba", {"bb", "aa", "aa"}, {})), EndsThePromise());
  EXPECT_THAT(Judge(DisputeOf("ba", {"bb", "aa"}, {})), EndsThePromise());

  Dispute other_data = DisputeOf("ab", {"aa", "bb", "aa"});
  other_data.samples_differ = true;
  EXPECT_THAT(Judge(other_data), EndsThePromise());
}

TEST(Verdict, ANewWorkerIsBlamedOnlyIfItShouldHaveTheSameCode) {
  Dispute dispute = DisputeOf("ab", {"aa", "bb", "aa"}, {});
  EXPECT_THAT(Judge(dispute), Is(Kind::kFaultySlot, ElementsAre(1)));
  dispute.reruns[1].keeps_same_bits = false;
  EXPECT_THAT(Judge(dispute), EndsThePromise());
}

TEST(Verdict, TwoWorkersThatOnceAgreedHaveNoMajority) {
  EXPECT_EQ(Judge(DisputeOf("ab", {"aa", "bb"})).kind, Kind::kUndecided);
  EXPECT_EQ(Judge(DisputeOf("ab", {"aa", "bb", "bb", "aa"})).kind, Kind::kUndecided);
}

TEST(Verdict, OneWrongResultIsForgivenOnce) {
  EXPECT_THAT(Judge(DisputeOf("ba", {"aa", "aa", "aa"})), Is(Kind::kOneOff, ElementsAre(0)));
  EXPECT_THAT(Judge(DisputeOf("ba", {"aa"})), Is(Kind::kOneOff, ElementsAre(0)));
  Dispute dispute = DisputeOf("ab", {"aa", "aa", "aa", "aa"});
  EXPECT_THAT(Judge(dispute), Is(Kind::kOneOff, ElementsAre(1)));

  Dispute elsewhere_too = dispute;
  elsewhere_too.mismatched[2] = true;
  EXPECT_THAT(Judge(elsewhere_too), EndsThePromise());
  dispute.reruns[1].history.had_one_off = true;
  EXPECT_THAT(Judge(dispute), EndsThePromise());
  EXPECT_THAT(Judge(DisputeOf("ba", {"aa", "aa"}, {})), EndsThePromise());
  EXPECT_THAT(Judge(DisputeOf("bc", {"aa", "aa"})), EndsThePromise());
}

TEST(Verdict, AnAttributeThatANewWorkerLacksIsNotItsSlotsFault) {
  Dispute dispute = DisputeOf("ab", {"aa", "aa", "bb"});
  dispute.reruns[0].as_new_worker = dispute.reruns[1].as_new_worker = 'b';
  EXPECT_EQ(Judge(dispute).kind, Kind::kUnsavedAttribute);
}

}  // namespace
}  // namespace ballast
