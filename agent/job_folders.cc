#include "agent/job_folders.h"

#include <absl/log/log.h>
#include <absl/strings/str_replace.h>

#include <array>

#include "common/files.h"
#include "common/text.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// Each holds a folder or a file for every job.
constexpr char kLastUsed[] = "last-used";
constexpr std::array kKinds = {"logs", "work", kLastUsed};
constexpr char kTrash[] = "jobs-to-delete";

// Whatever else someone keeps in these folders stays.
bool IsJobId(const std::string& name) {
  return name.size() == 10 && name[0] == 'j' &&
         name.find_first_not_of("0123456789abcdef", 1) == std::string::npos;
}

std::set<std::string> JobsIn(const fs::path& state) {
  std::set<std::string> names;
  for (const char* kind : kKinds) {
    std::error_code error;
    for (fs::directory_iterator entry(state / kind, error), end; !error && entry != end;
         entry.increment(error)) {
      if (IsJobId(entry->path().filename())) names.insert(entry->path().filename());
    }
  }
  return names;
}

}  // namespace

std::string AsFileName(const std::string& text) { return absl::StrReplaceAll(text, {{"/", "_"}}); }

JobFolders::JobFolders(fs::path state, absl::Duration keep)
    : state_(std::move(state)), keep_(keep), sweeper_(&JobFolders::SweepUntilStopped, this) {}

JobFolders::~JobFolders() {
  const absl::MutexLock lock(mutex_);
  stopping_ = has_news_ = true;
}

std::shared_ptr<void> JobFolders::Use(const std::string& job) {
  const std::string name = AsFileName(job);
  const absl::MutexLock lock(mutex_);
  ++users_[name];
  return {nullptr, [this, name](void*) {
            const absl::MutexLock releasing(mutex_);
            if (--users_[name] == 0 && deleted_.contains(name)) has_news_ = true;
          }};
}

void JobFolders::Delete(const std::string& job) {
  const absl::MutexLock lock(mutex_);
  deleted_.insert(AsFileName(job));
  has_news_ = true;
}

void JobFolders::MarkUsed(const std::string& name) const {
  // If this fails, so does HasExpired, and the folders stay.
  MakeFolders(state_ / kLastUsed).IgnoreError();
  if (!WriteFileAtomically(state_ / kLastUsed / name, "").ok()) {
    std::error_code ignored;
    fs::remove(state_ / kLastUsed / name, ignored);
  }
}

bool JobFolders::HasExpired(const std::string& name) const {
  std::error_code error;
  const fs::file_time_type used = fs::last_write_time(state_ / kLastUsed / name, error);
  // What an earlier release left gets the whole time from now.
  if (error) MarkUsed(name);
  return !error && absl::FromChrono(fs::file_time_type::clock::now() - used) > keep_;
}

void JobFolders::Sweep() {
  std::map<std::string, int> used;
  std::set<std::string> deleted;
  {
    const absl::MutexLock lock(mutex_);
    used = users_;
    std::erase_if(users_, [](const auto& entry) { return entry.second == 0; });
    deleted = deleted_;
    std::erase_if(deleted_, [&](const std::string& name) { return !users_.contains(name); });
  }
  for (const auto& [name, count] : used) MarkUsed(name);
  std::error_code error;
  for (const std::string& name : JobsIn(state_)) {
    if (!deleted.contains(name) && (used.contains(name) || !HasExpired(name))) continue;
    MakeFolders(state_ / kTrash).IgnoreError();
    // Only renamed here, so that a new worker neither waits nor finds half a folder.
    const absl::MutexLock lock(mutex_);
    if (users_.contains(name)) continue;
    for (const char* kind : kKinds) {
      fs::rename(state_ / kind / name, state_ / kTrash / RandomHex(16), error);
    }
  }
  fs::remove_all(state_ / kTrash, error);
  LOG_IF(WARNING, error) << "cannot empty " << state_ / kTrash << ": " << error.message();
}

void JobFolders::SweepUntilStopped() {
  const absl::Duration period = std::clamp(keep_ / 4, absl::Milliseconds(100), absl::Hours(1));
  for (bool last = false; !last; Sweep()) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&has_news_), period);
    has_news_ = false;
    last = stopping_;
  }
}

}  // namespace ballast
