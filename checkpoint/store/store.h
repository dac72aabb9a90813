#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// A folder of immutable objects. Thread-safe. A missing object gives NOT_FOUND.
class Store {
 public:
  virtual ~Store() = default;

  // Called, on any thread, whenever some more bytes have gone out.
  using OnProgress = std::function<void()>;

  // Writes the pieces as one object. It appears whole or not at all, and is durable on return.
  virtual absl::Status Put(
      std::string_view name, std::span<const std::string_view> pieces,
      const OnProgress& on_progress = [] {}) = 0;

  // As Put, but fails with ALREADY_EXISTS if the name is taken, so one of several racing writers
  // wins. A retry inside the call can meet its own write. In a folder only the user may read it.
  virtual absl::Status Create(std::string_view name, std::string_view bytes) = 0;

  // Makes a new object of the one at `uri`, in a store of the same kind, without sending its bytes.
  // As with Put, it is whole and durable, and it outlives the other. The two may share their bytes.
  // A store that cannot do so gives UNIMPLEMENTED or PERMISSION_DENIED.
  virtual absl::Status Copy(const std::string& uri, std::string_view name) = 0;

  // Makes durable an object that can be seen although another writer's Put has not returned yet.
  virtual absl::Status Sync() { return absl::OkStatus(); }

  // Fills `into`. An object that ends too soon gives DATA_LOSS.
  virtual absl::Status Read(std::string_view name, int64_t offset, std::span<char> into) = 0;

  virtual absl::StatusOr<int64_t> Size(std::string_view name) = 0;

  // While this stays the same, so do the object's bytes. Empty if the store cannot vouch for that.
  virtual absl::StatusOr<std::string> EntityTag(std::string_view /*name*/) { return ""; }

  // Asks that the next reads come from where the object is kept, and not from this host's memory.
  virtual void DropCache(std::string_view /*name*/) {}

  // The names of the objects and folders directly inside, sorted. Empty if the folder is missing.
  virtual absl::StatusOr<std::vector<std::string>> List() = 0;

  // Succeeds if the object is already gone. A folder goes with its last object.
  virtual absl::Status Delete(std::string_view name) = 0;

  // Drops what writers that died have left out of List's sight, at any depth below the folder.
  virtual absl::Status AbortUploads(const std::function<bool(const std::string& path)>& /*which*/) {
    return absl::OkStatus();
  }

  // How many reads at once get the most out of it.
  virtual int parallel_reads() const { return 2; }
};

// Touches nothing: the folder is made by the first Put.
std::unique_ptr<Store> OpenStore(const std::string& uri);

std::unique_ptr<Store> OpenFolderStore(const std::string& path);

// With the AWS SDK's usual credentials, region and endpoint.
std::unique_ptr<Store> OpenS3Store(const std::string& uri);

// An object of more than `limit` bytes gives DATA_LOSS.
absl::StatusOr<std::string> ReadObject(Store& store, std::string_view name, int64_t limit);

}  // namespace ballast
