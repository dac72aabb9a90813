#pragma once

#include <absl/synchronization/mutex.h>

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <thread>

#include "server/core/cluster.h"

namespace ballast {

// A folder of TensorBoard event files for each job. A thread of its own writes them, so a slow disk
// holds up no call. Thread-safe.
class EventFiles {
 public:
  explicit EventFiles(std::filesystem::path root);
  ~EventFiles();

  // Whatever the job's name, this is one name inside the root.
  static std::string FolderOf(const JobRecord& job);

  void Append(const std::string& folder, const std::string& records);
  void Delete(const std::string& folder);

 private:
  void WriteUntilStopped();
  absl::Status Write(const std::string& folder, const std::string& records);

  const std::filesystem::path root_;
  // For the writing thread only. Each start of the coordinator, and each failed write, begins new
  // files, so nothing ever follows a torn record.
  std::map<std::string, std::filesystem::path> files_;

  absl::Mutex mutex_;
  std::map<std::string, std::string> pending_ ABSL_GUARDED_BY(mutex_);
  size_t pending_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<std::string> deleted_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread writer_;
};

}  // namespace ballast
