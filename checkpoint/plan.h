#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ballast/v1/checkpoint.pb.h"
#include "checkpoint/safetensors.h"

namespace ballast {

// Where every byte of a checkpoint goes. It follows from the tensors' names and types and from
// which are frozen, so workers agree on it without talking. The files do not depend on how many
// write them, unless the state is sharded.
class Plan {
 public:
  // One chunk of one of the manifest's tensors.
  struct Piece {
    int tensor;
    int chunk;
  };

  // The metadata entry in which a file lists its pieces' checksums.
  static constexpr char kChecksumsKey[] = "ballast.checksums";

  // Each module's `frozen` tensors get files of their own, which stay the same from save to save
  // whatever becomes of the rest. A tensor in `writers` is in a file of the worker of that rank.
  static absl::StatusOr<Plan> Make(std::vector<TensorInfo> tensors,
                                   const std::set<std::string>& frozen = {},
                                   const std::map<std::string, int>& writers = {});

  // Has the files, tensors and chunks, but no checksums.
  const v1::Manifest& manifest() const { return manifest_; }

  // In the order of their bytes in the file.
  const std::vector<Piece>& pieces(int file) const { return pieces_[file]; }
  const v1::Chunk& chunk(Piece piece) const {
    return manifest_.tensors(piece.tensor).chunks(piece.chunk);
  }

  // The file's size without its header.
  int64_t DataSize(int file) const;

  // The files that worker `rank` of `workers` writes.
  std::vector<int> FilesOf(int rank, int workers) const;

  // `checksums` are the pieces', end to end.
  std::string Header(int file, const std::string& checksums) const;

 private:
  void CutIntoFiles(const std::map<int, std::vector<int>>& tensors_by_writer);
  void PlaceChunks(int file);

  v1::Manifest manifest_;
  std::vector<std::vector<Piece>> pieces_;
  // By file. -1 if any worker can write it.
  std::vector<int> writers_;
};

}  // namespace ballast
