#include "common/log_lines.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace ballast {
namespace {

using testing::ElementsAre;

// An unfinished line ends in "...".
std::vector<std::string> Shown(const std::string& data, bool unfinished = false) {
  v1::LogChunk chunk;
  chunk.set_data(data);
  chunk.set_unfinished(unfinished);
  std::vector<std::string> texts;
  for (const auto& [offset, line] : SplitLines(chunk)) {
    texts.push_back(line.text() + (line.unfinished() ? "..." : ""));
  }
  return texts;
}

TEST(SplitLines, KeepsWhatWasDrawnLast) {
  EXPECT_THAT(Shown("a\r\n\r\n\r1%\r2%\nb"), ElementsAre("a", "", "2%", "b"));
  EXPECT_THAT(Shown("\r1%\r\x1b[K2%\r", /*unfinished=*/true), ElementsAre("2%..."));
}

TEST(SplitLines, FollowsANestedBarAndLosesNothingPrintedAfterIt) {
  EXPECT_THAT(Shown("\router\n\r1\x1b[A\n\r2\x1b[A\n"), ElementsAre("outer", "2..."));
  EXPECT_THAT(Shown("\r1\x1b[A\n\r \x1b[Aloss 3\n"), ElementsAre("loss 3"));
}

}  // namespace
}  // namespace ballast
