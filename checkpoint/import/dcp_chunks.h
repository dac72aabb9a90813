// The .distcp files of a DCP folder, and the tensors that are cut up among them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "checkpoint/import/dcp_metadata.h"
#include "checkpoint/import/torch_file.h"

namespace ballast::dcp {

// A missing file gives NOT_FOUND.
using OpenFile = std::function<absl::StatusOr<Blob>(const std::string& name)>;

class ChunkReader {
 public:
  // Checks that every chunk lies within a file that is there.
  static absl::StatusOr<ChunkReader> Open(const std::vector<Leaf>& leaves, const OpenFile& open);

  absl::StatusOr<std::shared_ptr<TorchFile>> OpenChunk(const Chunk& chunk) const;

  // Reads whole elements of the tensor's row-major bytes. A chunk stays in memory until its last
  // element is read, or another tensor is. So memory holds at most one tensor.
  absl::Status Read(const Leaf& tensor, int64_t start, std::span<char> into);

 private:
  absl::Status ReadChunk(const Leaf& tensor, const Chunk& chunk, int64_t start,
                         std::span<char> into);

  std::map<std::string, Blob> files_;
  const Leaf* current_ = nullptr;
  std::map<const Chunk*, StoredTensor> held_;
  std::string scratch_;
};

}  // namespace ballast::dcp
