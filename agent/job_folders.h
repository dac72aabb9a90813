#pragma once

#include <absl/synchronization/mutex.h>

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>

namespace ballast {

// Deletes a job's logs and its unpacked code from the node, once the job is deleted or has had no
// worker here for `keep`. A thread of its own does the work. Thread-safe.
class JobFolders {
 public:
  JobFolders(std::filesystem::path state, absl::Duration keep);
  ~JobFolders();

  // The job's folders stay while the result lives, which must not be longer than this does.
  std::shared_ptr<void> Use(const std::string& job);

  void Delete(const std::string& job);

 private:
  void SweepUntilStopped();
  void Sweep();
  void MarkUsed(const std::string& name) const;
  bool HasExpired(const std::string& name) const;

  const std::filesystem::path state_;
  const absl::Duration keep_;

  absl::Mutex mutex_;
  // By folder name. An entry stays at 0 until its last use has been marked.
  std::map<std::string, int> users_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> deleted_ ABSL_GUARDED_BY(mutex_);
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread sweeper_;
};

// A name that stays inside its folder.
std::string AsFileName(const std::string& text);

}  // namespace ballast
