#include "common/text.h"

#include <gtest/gtest.h>

namespace ballast {
namespace {

TEST(Printable, KeepsTextAndSpellsOutControls) {
  EXPECT_EQ(Printable("é\t漢\n"), "é\t漢\n");
  EXPECT_EQ(Printable("\x1b[2J\r\xc2\x9b"), R"(\x1b[2J\x0d\x9b)");
  EXPECT_EQ(Printable("a\xff\xc2"), "a??");
}

TEST(Nearest, SuggestsOnlyWhatIsClose) {
  EXPECT_EQ(Nearest("Replics", {"seed", "replicas"}), "replicas");
  EXPECT_EQ(Nearest("banana", {"seed", "replicas"}), "");
}

}  // namespace
}  // namespace ballast
