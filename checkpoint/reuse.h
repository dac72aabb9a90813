// Takes a file that has not changed from the job's previous checkpoint, in place of writing it.
//
// The earlier file is compared with the bytes that are to be saved, so nothing rests on what is
// frozen, and damage is not handed on. The new folder gets an object of its own name, so it needs
// no other folder.
#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/catalog.h"
#include "checkpoint/store/store.h"

namespace ballast {

// Thread-safe.
class FileReuse {
 public:
  using Warn = std::function<void(const std::string&)>;

  // A smaller file is written as fast, and older checkpoints then have bytes of their own.
  static constexpr int64_t kMinBytes = 64 << 10;

  // `folder` is the job's. `warn` is told of a damaged file, and of a store that refuses to copy.
  FileReuse(std::string folder, Warn warn) : folder_(std::move(folder)), warn_(std::move(warn)) {}

  // Whether the save now has the file `name`, with this header and data. If not, whatever the
  // cause, the caller writes it.
  bool TryCopy(const SaveId& save, const std::string& name, std::string_view header,
               std::string_view data, const Store::OnProgress& on_progress);

 private:
  struct Source {
    std::string checkpoint;
    std::string name;
  };

  // A header lists its file's tensors and their checksums, so its own checksum stands for the file.
  std::optional<Source> Find(const SaveId& save, const std::string& header_checksum);
  absl::Status Copy(const Source& source, Store& store, const std::string& name,
                    std::string_view header, std::string_view data,
                    const Store::OnProgress& on_progress);

  const std::string folder_;
  const Warn warn_;
  absl::Mutex mutex_;
  bool unimplemented_ ABSL_GUARDED_BY(mutex_) = false;
  bool told_of_refusal_ ABSL_GUARDED_BY(mutex_) = false;
  // The previous checkpoint's files by their headers' checksums, and the save they were found for.
  std::map<std::string, Source> sources_ ABSL_GUARDED_BY(mutex_);
  std::optional<SaveId> save_ ABSL_GUARDED_BY(mutex_);
  // The entity tags of the copies that it has made, by the same key. These need no comparing.
  std::map<std::string, std::string> tags_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast
