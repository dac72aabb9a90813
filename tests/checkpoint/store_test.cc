// The contract of every Store. It runs on a folder, or under the URI in $STORE_UNDER_TEST.

#include "checkpoint/store/store.h"

#include <array>
#include <random>

#include "common/get_env.h"
#include "common/parallel.h"
#include "common/status.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

using testing::ElementsAre;

class StoreContract : public testing::Test {
 protected:
  static absl::Status Put(Store& store, const std::string& name, std::string_view bytes) {
    return store.Put(name, std::array{bytes});
  }

  const TempFolder folder;
  const std::string uri = GetEnv("STORE_UNDER_TEST", folder / "root") + "/a b+é%" + RandomHex(8);
  const std::unique_ptr<Store> store = OpenStore(uri);
};

TEST_F(StoreContract, GivesBackAnyRangeOfWhatWasPutInPieces) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const size_t size : {0, 1, 8 << 20, (8 << 20) + 1, 25 << 20}) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const std::string_view all = bytes;
    Must(store->Put("x",
                    std::array{all.substr(0, size / 7), std::string_view(), all.substr(size / 7)}));
    EXPECT_TRUE(Must(ReadObject(*store, "x", 1 << 30)) == bytes) << size;
    std::string middle(size / 2, '\0');
    Must(store->Read("x", static_cast<int64_t>(size / 3), middle));
    EXPECT_TRUE(middle == all.substr(size / 3, size / 2)) << size;
  }
}

TEST_F(StoreContract, TellsWhatIsMissingFromWhatIsCutShort) {
  std::string into(4, '\0');
  EXPECT_TRUE(absl::IsNotFound(store->Size("x").status()));
  EXPECT_TRUE(absl::IsNotFound(store->Read("x", 0, into)));
  Must(Put(*store, "x", "12345"));
  EXPECT_TRUE(absl::IsDataLoss(store->Read("x", 2, into)));
  EXPECT_TRUE(absl::IsDataLoss(store->Read("x", 9, into)));
}

TEST_F(StoreContract, ListsItsOwnObjectsAndFoldersAndDeletesTwice) {
  EXPECT_THAT(Must(store->List()), ElementsAre());
  Must(Put(*store, "b", ""));
  Must(Put(*OpenStore(uri + "/a/"), "inner", "1"));
  Must(Put(*OpenStore(uri + "-neighbour"), "c", "1"));
  EXPECT_THAT(Must(store->List()), ElementsAre("a", "b"));
  for (int time = 0; time < 2; ++time) Must(OpenStore(uri + "/a")->Delete("inner"));
  EXPECT_THAT(Must(store->List()), ElementsAre("b"));
}

TEST_F(StoreContract, ACopyOutlivesItsSourceAndIsNotReplacedWithIt) {
  const std::unique_ptr<Store> other = OpenStore(uri + "-other");
  const absl::Status missing = other->Copy(uri + "/x", "y");
  if (absl::IsUnimplemented(missing)) GTEST_SKIP() << missing;
  EXPECT_TRUE(absl::IsNotFound(missing)) << missing;
  Must(Put(*store, "x", "first"));
  const std::string tag = Must(store->EntityTag("x"));
  Must(other->Copy(uri + "/x", "y"));
  Must(Put(*store, "x", "other"));
  EXPECT_TRUE(tag.empty() || tag != Must(store->EntityTag("x")));
  Must(store->Delete("x"));
  EXPECT_EQ(Must(ReadObject(*other, "y", 100)), "first");
}

TEST_F(StoreContract, ListsMoreThanOnePage) {
  Must(ParallelFor(1005, 8, [&](int, int64_t i) { return Put(*store, absl::StrCat(i), ""); }));
  const std::vector<std::string> names = Must(store->List());
  EXPECT_EQ(names.size(), 1005);
  EXPECT_TRUE(std::ranges::is_sorted(names));
}

TEST_F(StoreContract, OneOfRacingCreatorsWins) {
  std::vector<absl::Status> outcomes(8);
  Must(ParallelFor(8, 8, [&](int, int64_t i) {
    outcomes[i] = store->Create("lease", absl::StrCat(i));
    return absl::OkStatus();
  }));
  EXPECT_EQ(std::ranges::count_if(outcomes, absl::IsAlreadyExists), 7);
  EXPECT_TRUE(outcomes.at(std::stoi(Must(ReadObject(*store, "lease", 8)))).ok());
  EXPECT_EQ(Must(store->List()).size(), 1);
}

TEST_F(StoreContract, RacingWritersLeaveOneWholeObject) {
  Must(ParallelFor(8, 8, [&](int, int64_t i) {
    return Put(*store, "x", std::string(1 << 20, static_cast<char>(i)));
  }));
  const std::string bytes = Must(ReadObject(*store, "x", 1 << 20));
  EXPECT_TRUE(bytes == std::string(1 << 20, bytes[0]));
  EXPECT_THAT(Must(store->List()), ElementsAre("x"));
}

}  // namespace
}  // namespace ballast
