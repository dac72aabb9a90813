// The index of a torch.distributed.checkpoint (DCP) folder: a pickle of Metadata, which says of
// each leaf of the saved dict what it is, and where in the .distcp files it lies.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "checkpoint/import/found.h"

namespace ballast::dcp {

inline constexpr char kMetadataName[] = ".metadata";

// A box within a tensor, or a whole value of another kind. Its bytes are a torch.save file.
struct Chunk {
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;
  std::string file;
  int64_t file_offset = 0;
  int64_t length = 0;
};

// The keys of dicts and the indices of lists that lead to a leaf.
using Path = std::vector<std::variant<std::string, size_t>>;

struct Leaf {
  // The name is the path, joined with dots. With no dtype it is no tensor, and has one chunk.
  TensorInfo info;
  Path path;
  // They cover the tensor exactly, and none is empty.
  std::vector<Chunk> chunks;
};

// The number of elements, which must not overflow.
int64_t Volume(const std::vector<int64_t>& sizes);

// The leaves in the order in which the program had them.
absl::StatusOr<std::vector<Leaf>> ParseMetadata(std::string_view bytes);

}  // namespace ballast::dcp
