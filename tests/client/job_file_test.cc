#include "client/job_file.h"

#include <absl/strings/str_replace.h>

#include "common/get_env.h"
#include "common/proto.h"
#include "common/status.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr char kClean[] = R"(name: fashion
command: [ballast-train, --data=my data]
workers: {min: 2, max: 2}
device: gpu
training:
  global_batch: 128
  steps: 10000
  shuffle: true
  optimizer: {kind: sgd, lr: 0.001}
)";

absl::StatusOr<v1::JobSpec> Read(const std::string& text,
                                 const std::vector<std::string>& sets = {}) {
  JobFile file;
  RETURN_IF_ERROR(file.Parse(text, "job.yaml"));
  for (const std::string& each : sets) RETURN_IF_ERROR(file.Set(each));
  return file.Validated();
}

std::string With(std::string_view from, std::string_view to) {
  EXPECT_THAT(kClean, HasSubstr(from));
  return absl::StrReplaceAll(kClean, {{from, to}});
}

std::string Utf16(std::u16string_view text, bool big_endian = false) {
  std::string bytes;
  for (const char16_t unit : u"\ufeff" + std::u16string(text)) {
    const auto low = static_cast<char>(unit), high = static_cast<char>(unit >> 8);
    bytes += big_endian ? std::string{high, low} : std::string{low, high};
  }
  return bytes;
}

TEST(JobFile, Utf16KeepsItsCharactersAndLines) {
  for (const bool big_endian : {false, true}) {
    // One byte of U+010D is that of a carriage return.
    const v1::JobSpec spec = Must(Read(
        Utf16(u"name: \u010d\U0001F680\r\ncommand:\r\n- |\r\n  a\r\n  b\r\n- >\r\n  c\r\n  d\r\n",
              big_endian)));
    EXPECT_EQ(spec.name(), "\u010d\U0001F680");
    EXPECT_THAT(spec.command(), ElementsAre("a\nb\n", "c d\n"));
    EXPECT_THAT(ErrorOf(Read(Utf16(u"name: a\r\n\r\nnmae: b\r\n", big_endian)).status()),
                StartsWith("job.yaml:3: nmae"));
  }
}

TEST(JobFile, ReadsEveryEscapeOfJson) {
  const v1::JobSpec spec =
      Must(Read(R"({"command": ["\ud83d\ude80", "\\\uD83D\uDE80\u00e9\/\b", "\\ud83d\\ude80"]})",
                {R"(env={"A": "\ud83d\ude80"})"}));
  EXPECT_THAT(spec.command(),
              ElementsAre("\U0001F680", "\\\U0001F680\u00e9/\b", R"(\ud83d\ude80)"));
  EXPECT_EQ(spec.env().at("A"), "\U0001F680");
  // Outside double quotes, YAML has no escapes.
  EXPECT_THAT(Must(Read(R"(command: ['\ud83d\ude80'])")).command(), ElementsAre(R"(\ud83d\ude80)"));
  EXPECT_THAT(ErrorOf(Read("{\n\"name\": \"\\ud83d\"}").status()),
              AllOf(StartsWith("job.yaml:2: "), HasSubstr("surrogate")));
}

TEST(JobFile, ABlockScalarMayHoldWhatWouldBeAMistakeOutsideIt) {
  const std::string text = "command:\n- |\n  a\n  \u00a0b\n  c:\u00a0d\n  \t```\n";
  EXPECT_THAT(Must(Read(text)).command(), ElementsAre("a\n\u00a0b\nc:\u00a0d\n\t```\n"));
  EXPECT_THAT(ErrorOf(Read(text + "nmae: a").status()), StartsWith("job.yaml:7: nmae: unknown"));
  EXPECT_THAT(ErrorOf(Read(text + "```").status()), StartsWith("job.yaml:7: a Markdown fence"));
}

TEST(JobFile, OtherSpellingsGiveTheCleanResult) {
  const v1::JobSpec clean = Must(Read(kClean));
  for (const std::string& text : {
           std::string("\xef\xbb\xbf") + kClean,
           Utf16(std::u16string(std::begin(kClean), std::end(kClean) - 1)),
           With("\n", "\r\n"),
           With("\n", "\r"),
           With("0.001", "1e-3"),
           With("10000", "10_000"),
           With("10000", "1e4"),
           With("128", "'128'"),
           With("true", "yes"),
           With("gpu", "GPU"),
           With("{min: 2, max: 2}", "2"),
           With("[ballast-train, --data=my data]", "ballast-train --data='my data'"),
           "x-base: &base {kind: sgd, lr: 5}\n" + With("kind: sgd", "<<: *base"),
           ToJson(clean, /*all_fields=*/false),
       }) {
    EXPECT_EQ(ToJson(Must(Read(text))), ToJson(clean)) << text;
  }
}

TEST(JobFile, AMistakeGetsItsLineAndField) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {With("steps", "stpes"), "7: training.stpes: unknown field. Did you mean steps?"},
      {With("device: gpu", "seed: 1"), "4: seed: unknown field. Did you mean training.seed?"},
      {With("  steps", "\u00a0 steps"), "7: indented with no-break spaces"},
      {With("steps: ", "steps:\u00a0"), "7: a no-break space follows the colon"},
      {std::string("```yaml\n") + kClean, "1: a Markdown fence"},
      {kClean + std::string("env:\n  A: b\n  \u00a0C: d"), "12: indented with no-break spaces"},
      {kClean + std::string("env:\n\tA: b"), "11: indented with a tab"},
      {kClean + std::string("```\n"), "10: a Markdown fence"},
      {With("gpu", "tpu"), "4: device: must be one of auto, cpu, gpu"},
      {With("128", "12.5"), "6: training.global_batch: must be a whole number"},
      {With("128", "1"), "6: training.global_batch: must be at least replicas x accumulation"},
      {With("128", "1e12"), "6: training.global_batch: is out of range"},
      {With("10000", "10.000"), "7: training.steps: must be a whole number with no point"},
      {With("10000", "10,000"), "7: training.steps: must be a number with a decimal point"},
      {With("0.001", "0,01"), "9: training.optimizer.01: is not a field. Write numbers"},
      {With("0.001", "-1"), "9: training.optimizer.lr: must be at least 0"},
      {With("0.001", ".nan"), "9: training.optimizer.lr: must be a number"},
      {With("lr: 0.001", "momentum: 0.9"), "9: training.optimizer.lr: is required"},
      {With("sgd", "adam, momentum: 0.9"), "9: training.optimizer.momentum: is for sgd only"},
      {With("shuffle: true", "steps: 5"), "8: training.steps: is given twice"},
      {With("shuffle: true", "epochs: 5"),
       "8: training.epochs: cannot be given together with steps"},
      {With("shuffle: true", "sharding: true"),
       "8: training.sharding: must be one of none, optimizer"},
      {With("shuffle: true", "state_copies: 0"), "8: training.state_copies: must be at least 1"},
      {With("shuffle: true", "state_copies: 65"), "8: training.state_copies: must be at most 64"},
      {With("  shuffle", "\tshuffle"), "8: indented with a tab"},
      {With("max: 2", "max: 1"), "3: workers.max: must be at least 2"},
      {With("[ballast-train, --data=my data]", "a | b"), "2: command: has |, which needs a shell"},
      {With("fashion", "caf\xe9"), "1: name: is not UTF-8"},
      {kClean + std::string("---\nname: b"), "11: a second document"},
      {"[", "1: not valid YAML"},
  };
  for (const auto& [text, error] : cases) {
    EXPECT_THAT(ErrorOf(Read(text).status()), StartsWith("job.yaml:" + error));
  }
}

TEST(JobFile, OddIndentationNeverChangesWhatIsRead) {
  const std::string clean =
      "name: a\ncommand:\n  - b\n  - 'c'\nenv:\n  name: 'd'\n  E: f\ncheckpoint:\n  keep: 2\n"
      "training:\n  init_from:\n    path: g\n    ignore:\n      - h\n      - i\n  seed: 1\n";
  const std::string expected = Must(Read(clean)).DebugString();
  for (size_t at = clean.find(' '); at != std::string::npos; at = clean.find(' ', at + 1)) {
    for (const size_t count : {size_t{1}, clean.find_first_not_of(' ', at) - at}) {
      for (const char* odd : {"\t", "\u00a0"}) {
        const std::string text = std::string(clean).replace(at, count, odd);
        const auto spec = Read(text);
        EXPECT_TRUE(!spec.ok() || spec->DebugString() == expected) << text;
      }
    }
  }
}

TEST(JobFile, RefusesWhatWouldNeverEnd) {
  EXPECT_THAT(ErrorOf(Read("env: &a {<<: *a}").status()), HasSubstr("limit"));
  EXPECT_THAT(ErrorOf(Read("{\"name\": \"a\"},\n").status()),
              HasSubstr("job.yaml:1: not valid YAML"));
  EXPECT_THAT(ErrorOf(Read(std::string(100'000, '[')).status()),
              HasSubstr("nested past the limit"));
}

TEST(JobFile, OverridesReachAnyField) {
  const v1::JobSpec spec =
      Must(Read(kClean, {"workers=1:3", "env.A.B=x: y", "training.epochs=2", "name=a: b",
                         "training.shuffle=null", "training.optimizer.groups=[{match: ['*']}]",
                         "training.optimizer.groups.0.lr=3"}));
  EXPECT_EQ(spec.workers().max(), 3);
  EXPECT_EQ(spec.env().at("A.B"), "x: y");
  EXPECT_EQ(spec.name(), "a: b");
  EXPECT_FALSE(spec.training().has_steps() || spec.training().has_shuffle());
  EXPECT_EQ(spec.training().optimizer().groups(0).lr(), 3);
  EXPECT_THAT(ErrorOf(Read(kClean, {"training.steps=0"}).status()),
              StartsWith("--set: training.steps"));
}

TEST(JobFile, ShardingOfNoneIsAChoiceAndNullIsNot) {
  const std::string text = kClean + std::string("  sharding: none\n  state_copies: 1\n");
  EXPECT_EQ(Must(Read(text)).training().sharding(), v1::SHARDING_NONE);
  EXPECT_EQ(Must(Read(text)).training().state_copies(), 1);
  EXPECT_EQ(Must(Read(text, {"training.sharding=optimizer"})).training().sharding(),
            v1::SHARDING_OPTIMIZER);
  EXPECT_EQ(Must(Read(kClean, {"training.sharding=none"})).training().sharding(),
            v1::SHARDING_NONE);
  EXPECT_FALSE(Must(Read(text, {"training.sharding=null"})).training().has_sharding());
}

TEST(JobFile, ExpandsTheHomeFolderInPaths) {
  const std::string home = GetEnv("HOME", "~");
  EXPECT_THAT(Must(Read("command: [~/x, --data=~/y, a~/b]")).command(),
              ElementsAre(home + "/x", "--data=" + home + "/y", "a~/b"));
}

}  // namespace
}  // namespace ballast
