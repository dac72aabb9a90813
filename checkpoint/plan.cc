#include "checkpoint/plan.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <map>

#include "checkpoint/checksum.h"
#include "checkpoint/manifest.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

// Enough files to spread a save over workers, and few enough that syncing each costs little.
constexpr int64_t kUsualFileCount = 32;
constexpr int64_t kMinFileBytes = 1 << 20;
constexpr int64_t kMaxFileBytes = 256 << 20;
constexpr int kAnyWriter = -1;

}  // namespace

absl::StatusOr<Plan> Plan::Make(std::vector<TensorInfo> tensors,
                                const std::set<std::string>& frozen,
                                const std::map<std::string, int>& writers) {
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  const auto twin = std::ranges::adjacent_find(tensors, {}, &TensorInfo::name);
  if (twin != tensors.end()) {
    return absl::InvalidArgumentError("two tensors are named " + twin->name);
  }
  Plan plan;
  plan.manifest_.set_format_version(kCheckpointFormat);
  std::map<int, std::vector<int>> changing;
  std::map<std::string, std::map<int, std::vector<int>>> frozen_by_module;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.name != ValidUtf8(tensor.name)) {
      return absl::InvalidArgumentError("a tensor's name is not UTF-8: " + Printable(tensor.name));
    }
    ASSIGN_OR_RETURN(const int64_t size, ByteSize(tensor));
    const std::string module = tensor.name.substr(0, tensor.name.rfind('/'));
    auto& group = frozen.contains(tensor.name) ? frozen_by_module[module] : changing;
    const auto writer = writers.find(tensor.name);
    group[writer == writers.end() ? kAnyWriter : writer->second].push_back(
        plan.manifest_.tensors_size());
    v1::TensorEntry& entry = *plan.manifest_.add_tensors();
    entry.set_name(tensor.name);
    entry.set_dtype(tensor.dtype);
    entry.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    // An empty tensor gets one empty chunk, so that it too appears in a file.
    for (int64_t start = 0; start == 0 || start < size; start += kChunkBytes) {
      v1::Chunk& chunk = *entry.add_chunks();
      chunk.set_start(start);
      chunk.set_size(std::min(kChunkBytes, size - start));
    }
  }
  plan.CutIntoFiles(changing);
  for (const auto& [module, group] : frozen_by_module) plan.CutIntoFiles(group);
  for (int file = 0; file < std::ssize(plan.pieces_); ++file) plan.PlaceChunks(file);
  return plan;
}

void Plan::CutIntoFiles(const std::map<int, std::vector<int>>& tensors_by_writer) {
  int64_t total_bytes = 0;
  for (const auto& [writer, tensors] : tensors_by_writer) {
    for (const int tensor : tensors) total_bytes += *ByteSize(InfoOf(manifest_.tensors(tensor)));
  }
  const int64_t target = std::clamp(total_bytes / kUsualFileCount, kMinFileBytes, kMaxFileBytes);
  for (const auto& [writer, tensors] : tensors_by_writer) {
    int64_t filled = target;
    for (const int tensor : tensors) {
      for (int index = 0; index < manifest_.tensors(tensor).chunks_size(); ++index) {
        if (filled >= target) {
          pieces_.emplace_back();
          writers_.push_back(writer);
          filled = 0;
        }
        pieces_.back().push_back({tensor, index});
        filled += chunk({tensor, index}).size();
      }
    }
  }
}

void Plan::PlaceChunks(int file) {
  std::ranges::stable_sort(pieces_[file], std::greater(), [this](Piece piece) {
    return ElementSize(manifest_.tensors(piece.tensor).dtype());
  });
  v1::FileEntry& entry = *manifest_.add_files();
  entry.set_name(absl::StrFormat("part-%05d.safetensors", file));
  entry.set_header_size(
      std::ssize(Header(file, std::string(pieces_[file].size() * kChecksumDigits, '0'))));
  int64_t offset = entry.header_size();
  for (const Piece piece : pieces_[file]) {
    v1::Chunk& placed = *manifest_.mutable_tensors(piece.tensor)->mutable_chunks(piece.chunk);
    placed.set_file(entry.name());
    placed.set_file_offset(offset);
    offset += placed.size();
  }
  entry.set_size(offset);
}

int64_t Plan::DataSize(int file) const {
  return manifest_.files(file).size() - manifest_.files(file).header_size();
}

std::vector<int> Plan::FilesOf(int rank, int workers) const {
  std::vector<int64_t> loads(workers);
  std::vector<int> share;
  const auto assign = [&](int file, int64_t worker) {
    loads.at(worker) += manifest_.files(file).size();
    if (worker == rank) share.push_back(file);
  };
  for (int file = 0; file < manifest_.files_size(); ++file) {
    if (writers_[file] != kAnyWriter) assign(file, writers_[file]);
  }
  // Each other file goes to the worker with the fewest bytes so far.
  for (int file = 0; file < manifest_.files_size(); ++file) {
    if (writers_[file] == kAnyWriter) assign(file, std::ranges::min_element(loads) - loads.begin());
  }
  return share;
}

std::string Plan::Header(int file, const std::string& checksums) const {
  std::vector<TensorInfo> entries;
  for (const Piece piece : pieces_[file]) {
    const v1::TensorEntry& tensor = manifest_.tensors(piece.tensor);
    TensorInfo entry = InfoOf(tensor);
    if (tensor.chunks_size() > 1) {
      absl::StrAppend(&entry.name, "#", piece.chunk);
      entry.shape = {chunk(piece).size() / ElementSize(entry.dtype)};
    }
    entries.push_back(std::move(entry));
  }
  return EncodeHeader(entries, {{"format", "pt"}, {kChecksumsKey, checksums}});
}

}  // namespace ballast
