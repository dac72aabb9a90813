#include <absl/strings/match.h>

#include <fstream>
#include <random>

#include "checkpoint/catalog.h"
#include "checkpoint/checksum.h"
#include "checkpoint/compare.h"
#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "common/files.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

std::vector<TensorInfo> SmallTensors() {
  return {{"b", "U8", {3}}, {"a", "F32", {2, 2}}, {"empty", "F16", {0, 4}}, {"scalar", "I64", {}}};
}

void WriteOwnFiles(const std::string& uri, const Plan& plan, int rank, int workers) {
  for (const int file : plan.FilesOf(rank, workers)) {
    std::mt19937 random(file);
    std::string data(plan.DataSize(file), '\0');
    for (char& byte : data) byte = static_cast<char>(random());
    Must(WriteFile(*OpenStore(uri), plan, file, data));
  }
}

v1::Manifest Save(const std::string& uri, const std::vector<TensorInfo>& tensors) {
  const Plan plan = Must(Plan::Make(tensors));
  WriteOwnFiles(uri, plan, 0, 1);
  return Must(TryToComplete(*OpenStore(uri), plan, {})).value_or(v1::Manifest());
}

absl::Status Verify(const std::string& uri) {
  const absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(uri);
  return reader.ok() ? reader->VerifyAll() : reader.status();
}

TEST(Checkpoint, ExistsOnlyOnceEveryShareIsWritten) {
  const TempFolder folder;
  const std::vector<TensorInfo> tensors = {{"big", "F32", {3, 1 << 20}}, {"small", "U8", {5}}};
  const Plan plan = Must(Plan::Make(tensors));
  for (const int rank : {2, 0, 1}) {
    EXPECT_FALSE(Must(TryToComplete(*OpenStore(folder / "c"), plan, {})).has_value());
    EXPECT_TRUE(absl::IsNotFound(Verify(folder / "c")));
    WriteOwnFiles(folder / "c", plan, rank, 3);
  }
  const auto manifest = Must(TryToComplete(*OpenStore(folder / "c"), plan, {}));
  Must(Verify(folder / "c"));
  EXPECT_EQ(manifest.value_or(v1::Manifest()).digest(), Save(folder / "alone", tensors).digest());
}

TEST(Checkpoint, AFlippedBitAnywhereIsCaught) {
  const TempFolder folder;
  Save(folder / "c", SmallTensors());
  int flips = 0;
  for (const auto& entry : fs::directory_iterator(folder / "c")) {
    const fs::path& path = entry.path();
    const std::string whole = Must(ReadFile(path, 1 << 20));
    for (size_t i = 0; i < whole.size(); ++i, ++flips) {
      std::string damaged = whole;
      damaged[i] ^= static_cast<char>(1 << (i % 8));
      std::ofstream(path) << damaged;
      ASSERT_TRUE(absl::IsDataLoss(Verify(folder / "c"))) << path << " at " << i;
    }
    std::ofstream(path) << whole << ' ';
    EXPECT_TRUE(absl::IsDataLoss(Verify(folder / "c")));
    std::ofstream(path) << whole;
  }
  EXPECT_GT(flips, 1000);
  Must(Verify(folder / "c"));
}

TEST(Checkpoint, TheDigestFollowsItsDocumentedDefinition) {
  const TempFolder folder;
  const Plan plan = Must(Plan::Make({{"x", "U8", {1, 3}}}));
  Must(WriteFile(*OpenStore(folder / "c"), plan, 0, "abc"));
  const auto details = FromText<v1::Manifest>("progress { step: 5 } platform: 'any'");
  const auto manifest = Must(TryToComplete(*OpenStore(folder / "c"), plan, details));
  EXPECT_EQ(Checksum(""), "99aa06d3014798d86001c324468d497f");  // XXH3-128's published value.
  EXPECT_EQ(manifest.value_or(v1::Manifest()).digest(),
            Checksum("x\nU8 [1, 3]\n" + Checksum(Checksum("abc")) + "\n"));
}

TEST(Plan, AModulesFrozenFilesDoNotDependOnTheOtherTensors) {
  const auto frozen_headers = [](std::vector<TensorInfo> tensors) {
    tensors.push_back({"model/a", "F32", {3, 1 << 20}});
    tensors.push_back({"model/c", "F32", {100}});
    const Plan plan = Must(Plan::Make(tensors, {"model/a", "model/c", "state/teacher/a"}));
    std::set<std::string> headers;
    for (int file = 0; file < plan.manifest().files_size(); ++file) {
      const std::string header = plan.Header(file, "");
      if (absl::StrContains(header, "model/a") || absl::StrContains(header, "model/c"))
        headers.insert(header);
    }
    return headers;
  };
  EXPECT_EQ(frozen_headers({}).size(), 4);
  EXPECT_EQ(frozen_headers({}), frozen_headers({{"model/b", "F32", {7}},
                                                {"optimizer/b/step", "F32", {1 << 28}},
                                                {"state/teacher/a", "F32", {9}}}));
}

TEST(Manifest, RefusesANewerFormatAndFilesOutsideItsFolder) {
  const TempFolder folder;
  v1::Manifest manifest = Save(folder / "c", SmallTensors());
  manifest.mutable_files(0)->set_name("../other.safetensors");
  EXPECT_THAT(ErrorOf(DecodeManifest(EncodeManifest(manifest)).status()), HasSubstr("bad entry"));
  manifest.set_format_version(2);
  EXPECT_THAT(ErrorOf(DecodeManifest(EncodeManifest(manifest)).status()),
              HasSubstr("format version 2"));
}

TEST(Compare, NamesEveryMismatchWithNearMatches) {
  const Plan plan = Must(Plan::Make({{"module.fc.weight", "F32", {2}}, {"fc.bias", "F32", {2}}}));
  const std::vector<TensorInfo> wanted = {{"fc.bias", "F32", {3}},
                                          {"module.fc1.weight", "F32", {2}}};
  EXPECT_EQ(ErrorOf(CheckSameTensors(plan.manifest(), wanted)),
            "fc.bias is F32 [2] in the checkpoint and F32 [3] in the program; module.fc1.weight is "
            "missing from the checkpoint (it has module.fc.weight); module.fc.weight is not in the "
            "program");
}

TEST(Catalog, SweepsOnlyItsOwnOlderSaves) {
  const TempFolder folder;
  const std::string job = folder / "job";
  const SaveId old{1, 5000}, kept{1, 5100}, abandoned{2, 50}, newest{2, 100}, later{2, 200};
  for (const SaveId& id : {old, kept, abandoned, newest, later}) Save(id.Uri(job), SmallTensors());
  fs::remove(abandoned.Uri(job) + "/manifest.json");
  Save(job + "/step-7", SmallTensors());
  std::ofstream(old.Uri(job) + "/notes.txt") << "mine";

  Must(Sweep(job, newest, std::vector{kept.Uri(job)}));
  EXPECT_FALSE(fs::exists(abandoned.Uri(job)));
  EXPECT_THAT(Must(OpenStore(old.Uri(job))->List()), testing::ElementsAre("notes.txt"));
  for (const std::string& uri : {kept.Uri(job), newest.Uri(job), later.Uri(job), job + "/step-7"}) {
    Must(Verify(uri));
  }
}

}  // namespace
}  // namespace ballast
