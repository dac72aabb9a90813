// The two containers of torch.save: a zip archive, or pickles followed by the storages.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "checkpoint/import/found.h"
#include "checkpoint/import/pickle.h"

namespace ballast {

class TorchFile {
 public:
  // Whether a file that begins so may be one.
  static bool Recognises(std::string_view start);
  static absl::StatusOr<std::shared_ptr<TorchFile>> Open(const Blob& blob);

  virtual ~TorchFile() = default;

  const pickle::Value& root() const { return *root_; }
  const pickle::Arena& values() const { return arena_; }
  int64_t size() const { return size_; }

  virtual absl::StatusOr<int64_t> StorageSize(const std::string& key) const = 0;

  // It is read whole, and the view lasts until another is asked for. One that is `shared` by
  // several tensors is kept, because those may be asked for in any order.
  absl::StatusOr<std::string_view> Storage(const std::string& key, bool shared);

 protected:
  virtual absl::Status Start(const Blob& blob) = 0;
  virtual absl::Status ReadStorage(const std::string& key, std::span<char> into) const = 0;

  absl::StatusOr<const pickle::Value*> Unpickle(std::string_view& bytes);
  void set_root(const pickle::Value* root) { root_ = root; }

 private:
  pickle::Arena arena_;
  const pickle::Value* root_ = nullptr;
  int64_t size_ = 0;
  std::map<std::string, std::string> held_;
  // The one of those that goes when another is read.
  std::optional<std::string> passing_;
};

// What a persistent id says of a storage.
struct StorageId {
  std::string key;
  std::string dtype;
  // Where an old file's view of a storage begins, in elements.
  int64_t view_offset = 0;
};

absl::StatusOr<StorageId> ParseStorageId(const pickle::Value& persistent);

}  // namespace ballast
