#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>

#include "ballast/v1/checkpoint.pb.h"
#include "checkpoint/byte_progress.h"
#include "checkpoint/store/store.h"

namespace ballast {

absl::StatusOr<v1::Manifest> ReadManifest(Store& store);

// Reads one checkpoint. Every byte that it hands out has been verified. Errors name the checkpoint;
// damage of any kind, a missing file included, gives DATA_LOSS.
class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(const std::string& uri);

  const std::string& uri() const { return uri_; }
  const v1::Manifest& manifest() const { return manifest_; }

  // Null if there is none of that name.
  const v1::TensorEntry* Find(std::string_view name) const;

  // Checks each file's size and header, which is all that ReadChunk does not see.
  absl::Status VerifyHeaders() const;

  // `into` has the chunk's size.
  absl::Status ReadChunk(const v1::TensorEntry& tensor, const v1::Chunk& chunk,
                         std::span<char> into) const;

  // Reads and verifies every chunk, several at once, in a few chunks' worth of memory. A chunk goes
  // to where `place` says, or if that is empty to `take`. These two are called one at a time.
  // Tensors that are not `wanted` are left out.
  using Place = absl::FunctionRef<std::span<char>(int tensor, const v1::Chunk&)>;
  using Take = absl::FunctionRef<void(int tensor, const v1::Chunk&, std::span<const char>)>;
  absl::Status ReadAll(
      Place place, Take take,
      absl::FunctionRef<bool(int tensor)> wanted = [](int) { return true; }) const;

  absl::Status VerifyAll(const ByteProgress& progress = nullptr) const;

 private:
  CheckpointReader(std::string uri, std::unique_ptr<Store> store, v1::Manifest manifest)
      : uri_(std::move(uri)), store_(std::move(store)), manifest_(std::move(manifest)) {}

  std::string uri_;
  std::unique_ptr<Store> store_;
  v1::Manifest manifest_;
};

}  // namespace ballast
