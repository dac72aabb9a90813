#include "server/coordinator/event_files.h"

#include <absl/log/log.h>
#include <absl/strings/ascii.h>

#include <fstream>

#include "common/files.h"
#include "common/status.h"
#include "common/tensorboard.h"

namespace ballast {
namespace {

constexpr absl::Duration kWritePeriod = absl::Seconds(1);
constexpr size_t kMostPendingBytes = 64 << 20;

}  // namespace

EventFiles::EventFiles(std::filesystem::path root)
    : root_(std::move(root)), writer_(&EventFiles::WriteUntilStopped, this) {}

EventFiles::~EventFiles() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

std::string EventFiles::FolderOf(const JobRecord& job) {
  std::string name = job.spec().name();
  for (char& letter : name) {
    if (absl::ascii_isascii(letter) && !absl::ascii_isalnum(letter) && letter != '-') letter = '_';
  }
  return name == job.id() ? name : name + "-" + job.id();
}

void EventFiles::Append(const std::string& folder, const std::string& records) {
  const absl::MutexLock lock(mutex_);
  if (records.empty() || pending_bytes_ > kMostPendingBytes) return;
  pending_[folder] += records;
  pending_bytes_ += records.size();
}

void EventFiles::Delete(const std::string& folder) {
  const absl::MutexLock lock(mutex_);
  deleted_.insert(folder);
}

absl::Status EventFiles::Write(const std::string& folder, const std::string& records) {
  std::filesystem::path& path = files_[folder];
  std::error_code ignored;
  const bool fresh = !std::filesystem::exists(path, ignored);
  if (fresh) {
    RETURN_IF_ERROR(MakeFolders(root_ / folder));
    path = root_ / folder / tensorboard::NewFileName();
  }
  std::ofstream file(path, std::ios::app | std::ios::binary);
  if (file << (fresh ? tensorboard::Header() : "") << records << std::flush)
    return absl::OkStatus();
  return FileError("write", std::exchange(path, {}));
}

void EventFiles::WriteUntilStopped() {
  for (bool last = false; !last;) {
    std::map<std::string, std::string> pending;
    std::set<std::string> deleted;
    {
      const absl::MutexLock lock(mutex_);
      last = mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kWritePeriod);
      pending.swap(pending_);
      deleted.swap(deleted_);
      pending_bytes_ = 0;
    }
    for (const auto& [folder, records] : pending) {
      const absl::Status status = Write(folder, records);
      LOG_IF_EVERY_N_SEC(WARNING, !status.ok(), 60) << "TensorBoard: " << status.message();
    }
    for (const std::string& folder : deleted) {
      std::error_code ignored;
      std::filesystem::remove_all(root_ / folder, ignored);
      files_.erase(folder);
    }
  }
}

}  // namespace ballast
