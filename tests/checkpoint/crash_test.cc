// Fails each write, link, sync and rename of a save in turn, and then cuts the power. The linker
// sends the store's calls through the functions at the end of this file.

#include <array>
#include <set>

#include "checkpoint/catalog.h"
#include "checkpoint/reader.h"
#include "checkpoint/reuse.h"
#include "checkpoint/writer.h"
#include "common/status.h"
#include "tests/support/helpers.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

enum class Loss : uint8_t { kNothing, kData, kNames, kBoth };

// Knows what a power cut could take.
struct Disk {
  int failing_call = -1;
  // After its failure the process does nothing more.
  bool fatal = false;
  int calls = 0;
  bool fired = false;
  // A write makes up for a copy that has failed.
  bool fired_in_copy = false;
  int links = 0;
  std::set<fs::path> unsynced_data;
  std::set<fs::path> unsynced_names;

  bool dead() const { return fatal && fired; }

  bool Fails() {
    const bool now = calls++ == failing_call;
    fired = fired || now;
    errno = EIO;
    return now || dead();
  }

  void Cut(Loss loss) const {
    std::error_code ignored;
    if (loss == Loss::kData || loss == Loss::kBoth) {
      for (const fs::path& path : unsynced_data)
        fs::resize_file(path, fs::file_size(path, ignored) / 2, ignored);
    }
    if (loss == Loss::kNames || loss == Loss::kBoth) {
      // The worst order: the manifest's name survives, and those before it do not.
      for (const fs::path& path : unsynced_names) {
        if (loss == Loss::kBoth || path.filename() != "manifest.json")
          fs::remove_all(path, ignored);
      }
    }
  }
};

Disk disk;

fs::path PathOf(int file) { return fs::read_symlink("/proc/self/fd/" + std::to_string(file)); }

// The tensor `b` is the same at every step.
char ByteOf(int tensor, int64_t step) { return static_cast<char>(tensor == 1 ? 1 : step); }

// What two workers do, with the sweep that follows the coordinator's answer.
absl::Status Save(const std::string& job, SaveId id, bool& acknowledged) {
  const Plan plan =
      Must(Plan::Make({{"a", "U8", {1 << 20}}, {"b", "U8", {1 << 20}}, {"c", "U8", {9}}}));
  const std::unique_ptr<Store> store = OpenStore(id.Uri(job));
  FileReuse reuse(job, [](const std::string& warning) { ADD_FAILURE() << warning; });
  v1::Manifest details;
  details.mutable_progress()->set_step(id.step);
  for (const int rank : {1, 0}) {
    for (const int file : plan.FilesOf(rank, 2)) {
      const std::string data(plan.DataSize(file), ByteOf(plan.pieces(file)[0].tensor, id.step));
      const std::string& name = plan.manifest().files(file).name();
      const bool copied = reuse.TryCopy(id, name, HeaderFor(plan, file, data), data, [] {});
      disk.fired_in_copy = disk.fired;
      if (!copied) RETURN_IF_ERROR(WriteFile(*store, plan, file, data));
    }
    ASSIGN_OR_RETURN(const auto manifest, TryToComplete(*store, plan, details));
    acknowledged = manifest.has_value();
  }
  return acknowledged ? Sweep(job, id, {}) : absl::InternalError("not whole");
}

// Whatever has a manifest must be whole, and hold its own step's bytes.
int64_t NewestStep(const std::string& job) {
  int64_t newest = -1;
  for (const SaveId& id : Must(ListSaves(job))) {
    const absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(id.Uri(job));
    if (absl::IsNotFound(reader.status())) continue;
    Must(reader.status());
    Must(reader->ReadAll([](int, const v1::Chunk&) { return std::span<char>(); },
                         [&](int tensor, const v1::Chunk&, std::span<const char> bytes) {
                           EXPECT_EQ(bytes.back(), ByteOf(tensor, id.step));
                         }));
    newest = id.step;
  }
  return newest;
}

// False once `call` is past the save's last.
bool FailAndCut(int call, bool fatal, Loss loss) {
  const TempFolder folder;
  const std::string job = fs::weakly_canonical(folder / "job");
  bool acknowledged = false;
  disk = {};
  Must(Save(job, {1, 10}, acknowledged));
  disk = {.failing_call = call, .fatal = fatal};
  acknowledged = false;
  const absl::Status status = Save(job, {1, 20}, acknowledged);
  const Disk before = std::exchange(disk, {});
  EXPECT_EQ(status.ok(), !before.fired || (before.fired_in_copy && !fatal));
  EXPECT_TRUE(before.fired || before.links == 1);
  before.Cut(loss);
  EXPECT_THAT(NewestStep(job), testing::AnyOf(20, acknowledged ? 20 : 10));

  Must(Save(job, {2, 20}, acknowledged));
  EXPECT_EQ(Must(ListSaves(job)).back().generation, 2);
  EXPECT_EQ(NewestStep(job), 20);
  return before.fired;
}

TEST(Crash, LeavesThePreviousCheckpointOrTheNewOneAndTheNewOneIfItWasAcknowledged) {
  for (const bool fatal : {false, true}) {
    for (const Loss loss : {Loss::kNothing, Loss::kData, Loss::kNames, Loss::kBoth}) {
      int call = 0;
      for (bool fired = true; fired; ++call) {
        SCOPED_TRACE(absl::StrCat("call ", call, ", fatal ", fatal, ", loss ", loss));
        fired = FailAndCut(call, fatal, loss);
      }
      EXPECT_GT(call, 20);
    }
  }
}

}  // namespace
}  // namespace ballast

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
extern "C" {
ssize_t __real_write(int file, const void* data, size_t size);
int __real_rename(const char* from, const char* to);
int __real_link(const char* from, const char* to);
int __real_mkdir(const char* path, mode_t mode);
int __real_unlink(const char* path);

using ballast::disk;

ssize_t __wrap_write(int file, const void* data, size_t size) {
  disk.unsynced_data.insert(ballast::PathOf(file));
  return disk.Fails() ? -1 : __real_write(file, data, size);
}

int __wrap_fsync(int file) {
  const std::filesystem::path path = ballast::PathOf(file);
  if (disk.Fails()) return -1;
  disk.unsynced_data.erase(path);
  std::erase_if(disk.unsynced_names, [&](const auto& each) { return each.parent_path() == path; });
  return 0;
}

int __wrap_rename(const char* from, const char* to) {
  if (disk.Fails()) return -1;
  if (disk.unsynced_data.erase(from) > 0) disk.unsynced_data.insert(to);
  disk.unsynced_names.insert(to);
  return __real_rename(from, to);
}

int __wrap_link(const char* from, const char* to) {
  if (disk.Fails()) return -1;
  ++disk.links;
  disk.unsynced_names.insert(to);
  return __real_link(from, to);
}

int __wrap_mkdir(const char* path, mode_t mode) {
  if (disk.Fails()) return -1;
  disk.unsynced_names.insert(path);
  return __real_mkdir(path, mode);
}

int __wrap_unlink(const char* path) { return disk.dead() ? -1 : __real_unlink(path); }
}
// NOLINTEND(bugprone-reserved-identifier)
