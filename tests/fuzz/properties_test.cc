#include <random>

#include "checkpoint/import/find.h"
#include "client/job_file.h"
#include "common/files.h"
#include "common/status.h"
#include "tests/fuzz/targets.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

using std::string_literals::operator""s;
using testing::HasSubstr;

std::string Mutated(std::string bytes, std::mt19937& random) {
  for (auto edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    switch (random() % 4) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes[at] = bytes[random() % bytes.size()];
        break;
      case 2:
        bytes.erase(at, random() % 8);
        break;
      default:
        bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 16));
    }
  }
  return bytes;
}

void ExpectRobust(const std::string& name, bool (*target)(const std::string&)) {
  std::map<bool, int> verdicts;
  for (const auto& file : std::filesystem::directory_iterator(BALLAST_FUZZ_SEEDS "/" + name)) {
    const std::string seed = Must(ReadFile(file, 1 << 20));
    EXPECT_TRUE(target(seed)) << file;
    std::mt19937 random(seed.size());
    for (int i = 0; i < 2000; ++i) ++verdicts[target(Mutated(seed, random))];
  }
  EXPECT_GT(verdicts[true], 0);
  EXPECT_GT(verdicts[false], 0);
}

TEST(DamagedInput, Pickle) { ExpectRobust("pickle", fuzz::Pickle); }
TEST(DamagedInput, WeightsFile) { ExpectRobust("weights_file", fuzz::WeightsFile); }
TEST(DamagedInput, DcpFolder) { ExpectRobust("dcp_folder", fuzz::DcpFolder); }
TEST(DamagedInput, Manifest) { ExpectRobust("manifest", fuzz::Manifest); }
TEST(DamagedInput, JobSpec) { ExpectRobust("job_spec", fuzz::JobSpec); }

std::string Repeated(const std::string& piece, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += piece;
  return text;
}

// `size` is what the file claims to have.
std::string RefusalOf(const std::string& bytes, int64_t size = 0) {
  const Blob blob{std::max<int64_t>(size, std::ssize(bytes)),
                  [&](int64_t start, std::span<char> into) {
                    bytes.copy(into.data(), into.size(), start);
                    return absl::OkStatus();
                  }};
  return ErrorOf(ReadWeightsFile(blob, "").status());
}

std::string RefusalOfPickle(const std::string& pickle) {
  return RefusalOf("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N." + pickle +
                   ".].");
}

std::string WithLength(const std::string& header, uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

TEST(Limits, APickleThatIsDeepEndlessOrHugeIsRefused) {
  EXPECT_THAT(RefusalOfPickle("N" + Repeated("\x85", 1'000'000)), HasSubstr("100 levels"));
  EXPECT_THAT(RefusalOfPickle("]2a"), HasSubstr("100 levels"));  // A list that holds itself.
  EXPECT_THAT(RefusalOfPickle("N" + Repeated("2\x86", 60)), HasSubstr("expand past the limit"));
  EXPECT_THAT(RefusalOfPickle(Repeated("(", 5'000'001)), HasSubstr("5,000,000 values"));
  EXPECT_THAT(RefusalOfPickle("X\xff\xff\xff\x7f"), HasSubstr("cut short"));
}

TEST(Limits, ASafetensorsHeaderThatIsDeepOrHugeIsRefused) {
  const std::string deep = R"({"a":)" + Repeated("[", 1'000'000);
  EXPECT_THAT(RefusalOf(WithLength(deep, deep.size())), HasSubstr("100 levels"));
  EXPECT_THAT(RefusalOf(WithLength("{", 100'000'001), int64_t{1} << 40), HasSubstr("100 MB"));
  const std::string overflow =
      R"({"a":{"dtype":"F32","shape":[4611686018427387904,4],"data_offsets":[0,0]}})";
  EXPECT_THAT(RefusalOf(WithLength(overflow, overflow.size())), HasSubstr("impossible"));
}

TEST(Limits, AManifestOrAJobFileThatIsDeepIsRefused) {
  EXPECT_FALSE(fuzz::Manifest(R"({"checksum": ")" + Repeated("0", 32) + R"(", "x":)" +
                              Repeated("[", 1'000'000)));
  EXPECT_THAT(ErrorOf(JobFile().Parse("command: " + Repeated("[", 500'000), "f")),
              HasSubstr("nested"));
}

TEST(Pickle, AnyStridedViewReadsAsItsElementsInRowMajorOrder) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    std::string shape, strides;
    std::string expected(1, static_cast<char>(random() % 8));
    const char offset = expected[0];
    for (auto dimensions = random() % 4; dimensions > 0; --dimensions) {
      const auto size = static_cast<char>(random() % 5), stride = static_cast<char>(random() % 7);
      shape += {'K', size};
      strides += {'K', stride};
      for (const char start : std::exchange(expected, "")) {
        for (int i = 0; i < size; ++i) expected += static_cast<char>(start + (i * stride));
      }
    }
    std::string file = absl::StrCat(
        "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.ctorch._utils\n_rebuild_"
        "tensor\n",
        "((U\x07storagectorch\nByteStorage\nU\x01kU\x06"
        "cuda:7K\x64tQK",
        std::string(1, offset), "(", shape, "t(", strides, "ttR.]U\x01ka.\x64\0\0\0\0\0\0\0"s);
    for (char i = 0; i < 100; ++i) file += i;
    const Found found = Must(ReadWeightsFile({std::ssize(file),
                                              [&](int64_t start, std::span<char> into) {
                                                file.copy(into.data(), into.size(), start);
                                                return absl::OkStatus();
                                              }},
                                             ""));
    const size_t skipped = random() % (expected.size() + 1);
    std::string values(expected.size() - skipped, '\0');
    Must(found.weights.at(0).read(static_cast<int64_t>(skipped), values));
    ASSERT_EQ(values, expected.substr(skipped)) << trial;
  }
}

}  // namespace
}  // namespace ballast
