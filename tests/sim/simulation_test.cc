#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>

#include "common/get_env.h"
#include "common/proto.h"
#include "tests/sim/world.h"

namespace ballast::sim {
namespace {

std::string Unfinished(const World& world) {
  std::string text;
  for (const auto& [serial, job] : world.cluster().active_jobs()) text += ToJson(*job, false);
  return text;
}

// World checks its invariants after every event. $SIM_SEEDS sets the number of seeds.
TEST(Simulation, IsSafeUnderFaultsAndFinishesEveryJobOnceHealed) {
  const int seeds = std::stoi(GetEnv("SIM_SEEDS", "1000"));
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    World world(seed);
    for (int tick = 0; tick < 100; ++tick) ASSERT_NO_THROW(world.Advance(/*faults=*/true));
    for (int tick = 0; tick < 25 || !world.AllFinished(); ++tick) {
      ASSERT_LT(tick, 2000) << Unfinished(world);
      world.Heal();
      ASSERT_NO_THROW(world.Advance(/*faults=*/false));
    }
  }
  EXPECT_EQ(World::Fired().size(), 21);
}

}  // namespace
}  // namespace ballast::sim
