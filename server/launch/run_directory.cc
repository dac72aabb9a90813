#include "server/launch/run_directory.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <set>

#include "checkpoint/checksum.h"
#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"
#include "server/launch/secrets.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
// Its name is Ballast's, because it is made private, and the directory may hold other things.
constexpr char kStateFolder[] = "/ballast-state";
constexpr char kLog[] = "log";
constexpr char kSecrets[] = "secrets";
constexpr int64_t kMostFileBytes = 1 << 30;
// So that a reader's entry is seldom deleted between its listing and its read.
constexpr int64_t kEntriesKept = 8;
constexpr int kReadAttempts = 5;

std::string NameOf(int64_t number) { return absl::StrFormat("%012d", number); }

absl::StatusOr<std::set<int64_t>> ListNumbers(Store& store) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store.List());
  std::set<int64_t> numbers;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number) && name == NameOf(number)) {
      numbers.insert(number);
    }
  }
  return numbers;
}

// Each file is a checksum, and then a message.
std::string Encode(const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  return Checksum(bytes) + bytes;
}

// A directory that was moved or copied must not use the checkpoints in the old place.
void Relocate(RunState& state, const std::string& uri) {
  const std::string before = std::exchange(*state.mutable_uri(), uri) + "/";
  if (before == uri + "/" || !state.has_job()) return;
  const auto move = [&](std::string& path) {
    if (path.starts_with(before)) path.replace(0, before.size() - 1, uri);
  };
  record::v1::JobRecord& job = *state.mutable_job();
  move(*job.mutable_checkpoint_folder());
  for (v1::Checkpoint& each : *job.mutable_checkpoints()) move(*each.mutable_uri());
}

// `probe` is a file that this process has just made in the folder.
absl::Status CheckPrivate(const fs::path& folder, const std::string& probe) {
  struct stat of_folder{};
  struct stat of_probe{};
  if (stat(folder.c_str(), &of_folder) != 0 || stat((folder / probe).c_str(), &of_probe) != 0) {
    return FileError("read", folder);
  }
  // Not getuid, which a network file system may map to another.
  if (of_folder.st_uid != of_probe.st_uid) {
    return absl::FailedPreconditionError(
        folder.string() + " belongs to another user, who could run commands as you through it");
  }
  if ((of_probe.st_mode & 077) != 0) {
    return absl::FailedPreconditionError(
        folder.string() + " is on a file system that does not keep a file private to its owner");
  }
  // Kubernetes opens a volume's folders to the group.
  if ((of_folder.st_mode & 077) != 0 && chmod(folder.c_str(), 0700) != 0) {
    return FileError("set the mode of", folder);
  }
  return absl::OkStatus();
}

int ItemsIn(const Segment& segment) {
  return segment.events_size() + segment.reports_size() + segment.chunks_size();
}

void DropFirst(int count, Segment& segment) {
  const auto drop = [count](auto& items) {
    items.DeleteSubrange(0, std::min(count, items.size()));
  };
  drop(*segment.mutable_events());
  drop(*segment.mutable_reports());
  drop(*segment.mutable_chunks());
}

}  // namespace

RunDirectory::RunDirectory(const std::string& uri) {
  std::error_code error;
  uri_ = ResolveUri(uri, fs::current_path(error));
  if (IsS3(uri_)) return;
  const fs::path canonical = fs::weakly_canonical(uri_, error);
  if (!error) uri_ = canonical;
}

std::unique_ptr<Store> RunDirectory::Open(const std::string& folder) const {
  return OpenStore(uri_ + kStateFolder + (folder.empty() ? "" : "/" + folder));
}

absl::Status RunDirectory::CheckExclusiveAndPrivate() const {
  const std::unique_ptr<Store> store = Open("");
  const std::string probe = ".probe-" + RandomHex(16);
  const absl::Cleanup remove = [&] { store->Delete(probe).IgnoreError(); };
  RETURN_IF_ERROR(store->Create(probe, "1"));
  absl::Status again = store->Create(probe, "2");
  if (again.ok()) {
    return absl::FailedPreconditionError(
        uri_ +
        " ignores If-None-Match, so two coordinators could write there at once. Use a "
        "shared folder, and keep the checkpoints on S3 with --set checkpoint.store=URI");
  }
  if (!absl::IsAlreadyExists(again)) return again;
  return IsS3(uri_) ? absl::OkStatus() : CheckPrivate(uri_ + kStateFolder, probe);
}

absl::StatusOr<RunSecrets> RunDirectory::Prepare() const {
  if (!IsS3(uri_)) {
    RETURN_IF_ERROR(MakeFolders(uri_));
    RETURN_IF_ERROR(MakeFolders(uri_ + kStateFolder, 0700));
    // A store's folder goes with its last file, and would then be made again for all to read.
    RETURN_IF_ERROR(OpenFile(uri_ + kStateFolder + "/.keep", O_WRONLY | O_CREAT, 0600).status());
  }
  RETURN_IF_ERROR(CheckExclusiveAndPrivate());
  ASSIGN_OR_RETURN(RunSecrets secrets, MakeRunSecrets());
  absl::Status made = Open("")->Create(kSecrets, Encode(secrets));
  if (made.ok()) return secrets;
  if (!absl::IsAlreadyExists(made)) return made;
  RETURN_IF_ERROR(Read("", kSecrets, secrets));
  return secrets;
}

absl::Status RunDirectory::Read(const std::string& folder, const std::string& name,
                                google::protobuf::Message& message) const {
  ASSIGN_OR_RETURN(const std::string file, ReadObject(*Open(folder), name, kMostFileBytes));
  const std::string_view bytes =
      std::string_view(file).substr(std::min<size_t>(file.size(), kChecksumDigits));
  if (file.starts_with(Checksum(bytes)) && message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(uri_, kStateFolder, folder.empty() ? "" : "/", folder,
                                          "/", name, " is damaged"));
}

absl::Status RunDirectory::TryToRefresh(RunEntry& entry) const {
  ASSIGN_OR_RETURN(const std::set<int64_t> numbers, ListNumbers(*Open(kLog)));
  RunEntry newest{.number = numbers.empty() ? 0 : *numbers.rbegin()};
  if (newest.number == entry.number) return absl::OkStatus();
  if (newest.number < entry.number) {
    return absl::FailedPreconditionError("the run's state in " + uri_ + " has been deleted");
  }
  const absl::Status read = Read(kLog, NameOf(newest.number), newest.state);
  if (absl::IsDataLoss(read)) {
    return absl::DataLossError(absl::StrCat(
        read.message(), ". Stop the run and delete that file, and the one before it will count"));
  }
  RETURN_IF_ERROR(read);
  if (newest.state.format_version() > kFormatVersion) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s has format version %d, and this release reads up to version %d. Upgrade Ballast", uri_,
        newest.state.format_version(), kFormatVersion));
  }
  Relocate(newest.state, uri_);
  entry = std::move(newest);
  return absl::OkStatus();
}

absl::Status RunDirectory::Refresh(RunEntry& entry) const {
  absl::Status status = TryToRefresh(entry);
  // The entry may have been deleted meanwhile. On NFS that gives a stale handle.
  for (int attempt = 1; attempt < kReadAttempts && !status.ok() && !absl::IsUnavailable(status);
       ++attempt) {
    status = TryToRefresh(entry);
  }
  return status;
}

absl::Status RunDirectory::Append(const RunEntry& entry) const {
  const std::unique_ptr<Store> log = Open(kLog);
  RunState state = entry.state;
  state.set_format_version(kFormatVersion);
  state.set_uri(uri_);
  const std::string name = NameOf(entry.number);
  const std::string bytes = Encode(state);
  absl::Status lost = absl::AbortedError("another node has taken over as the coordinator");
  if (absl::Status made = log->Create(name, bytes); absl::IsAlreadyExists(made)) {
    if (ReadObject(*log, name, kMostFileBytes).value_or("") != bytes) return lost;
  } else if (!made.ok()) {
    return made;
  }

  // Old entries are deleted, so a writer that has slept long may have found its number free again.
  ASSIGN_OR_RETURN(const std::set<int64_t> numbers, ListNumbers(*log));
  if (numbers.upper_bound(entry.number) != numbers.end()) return lost;
  if (entry.number > 1 && !numbers.contains(entry.number - 1)) {
    log->Delete(name).IgnoreError();
    return absl::FailedPreconditionError("the run's state in " + uri_ + " has been deleted");
  }
  for (const int64_t number : numbers) {
    if (number <= entry.number - kEntriesKept) log->Delete(NameOf(number)).IgnoreError();
  }
  return absl::OkStatus();
}

absl::Status RunDirectory::WriteSegment(const char* history, int64_t index,
                                        const Segment& segment) const {
  const absl::Status made = Open(history)->Create(NameOf(index), Encode(segment));
  return absl::IsAlreadyExists(made) ? absl::OkStatus() : made;
}

absl::Status RunDirectory::DeleteSegment(const char* history, int64_t index) const {
  return Open(history)->Delete(NameOf(index));
}

absl::Status RunDirectory::ReadHistory(const char* name, const History& history,
                                       HistoryCursor& cursor,
                                       absl::FunctionRef<void(const Segment&)> on_items) const {
  if (cursor.segment < history.first_segment()) cursor = {.segment = history.first_segment()};
  for (; cursor.segment < history.next_segment(); cursor = {.segment = cursor.segment + 1}) {
    Segment segment;
    const absl::Status read = Read(name, NameOf(cursor.segment), segment);
    // The oldest output may have gone since the entry was read.
    if (absl::IsNotFound(read) && std::string_view(name) == kOutputHistory) continue;
    RETURN_IF_ERROR(read);
    DropFirst(cursor.items, segment);
    on_items(segment);
  }
  Segment tail = history.tail();
  DropFirst(std::exchange(cursor.items, ItemsIn(tail)), tail);
  on_items(tail);
  return absl::OkStatus();
}

}  // namespace ballast
