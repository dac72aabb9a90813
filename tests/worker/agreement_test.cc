#include "worker/engine/session/agreement.h"

#include <gmock/gmock.h>

namespace ballast {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Claim At(int64_t stage, int call) { return {Holding::kJobState, {stage, call}}; }

constexpr Claim kJoiner;

TEST(Agreement, LevelSurvivorsGoOnInTheMiddleOfAStep) {
  EXPECT_THAT(WhoGoesAhead({At(4, 1), At(4, 1)}, /*needs_boundary=*/false), IsEmpty());
}

TEST(Agreement, ThoseBehindCatchUpFirst) {
  EXPECT_THAT(WhoGoesAhead({At(4, 1), At(4, 0), kJoiner, At(4, 0)}, false), ElementsAre(1, 3));
  EXPECT_THAT(WhoGoesAhead({At(6, kBoundary), At(4, 1)}, false), ElementsAre(1));
  EXPECT_THAT(WhoGoesAhead({At(6, kBoundary), At(6, 0)}, false), ElementsAre(0));
}

TEST(Agreement, AJoinerOrASaveWaitsForTheBoundary) {
  EXPECT_THAT(WhoGoesAhead({kJoiner, At(4, 0), At(4, 0)}, false), ElementsAre(1, 2));
  EXPECT_THAT(WhoGoesAhead({At(4, 0), At(4, 0)}, /*needs_boundary=*/true), ElementsAre(0, 1));
}

TEST(Agreement, AtABoundaryTheStateIsCopiedInstead) {
  EXPECT_THAT(WhoGoesAhead({At(4, kBoundary), kJoiner, At(6, kBoundary)}, true), IsEmpty());
  EXPECT_THAT(WhoGoesAhead({kJoiner, kJoiner}, false), IsEmpty());
}

TEST(WhoGoesAhead, WithShardsThoseAtAnEarlierBoundaryCatchUp) {
  Claim ahead = At(6, kBoundary);
  ahead.sharded = true;
  EXPECT_THAT(WhoGoesAhead({At(4, kBoundary), kJoiner, ahead}, false), ElementsAre(0));
  EXPECT_THAT(WhoGoesAhead({At(6, kBoundary), kJoiner, ahead}, true), IsEmpty());
}

}  // namespace
}  // namespace ballast
