#include "checkpoint/reader.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <mutex>

#include "checkpoint/checksum.h"
#include "checkpoint/manifest.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ballast {
namespace {

absl::Status Explain(const std::string& uri, const absl::Status& status) {
  if (absl::IsDataLoss(status) || absl::IsNotFound(status)) {
    return absl::DataLossError(absl::StrCat("checkpoint ", uri, " is damaged: ", status.message()));
  }
  return Annotate(status, "cannot read checkpoint " + uri);
}

absl::Status VerifyHeader(Store& store, const v1::FileEntry& file) {
  ASSIGN_OR_RETURN(const int64_t size, store.Size(file.name()));
  if (size != file.size()) {
    return absl::DataLossError(
        absl::StrFormat("%s has %d bytes and should have %d", file.name(), size, file.size()));
  }
  std::string header(file.header_size(), '\0');
  RETURN_IF_ERROR(store.Read(file.name(), 0, header));
  if (Checksum(header) != file.header_checksum()) {
    return absl::DataLossError("the header of " + file.name() + " does not match its checksum");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Manifest> ReadManifest(Store& store) {
  ASSIGN_OR_RETURN(std::string text, ReadObject(store, kManifestName, kMaxManifestBytes));
  return DecodeManifest(std::move(text));
}

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const std::string& uri) {
  std::unique_ptr<Store> store = OpenStore(uri);
  absl::StatusOr<v1::Manifest> manifest = ReadManifest(*store);
  if (absl::IsNotFound(manifest.status())) {
    return absl::NotFoundError(
        absl::StrCat("there is no checkpoint at ", uri, ": ", kManifestName, " is missing"));
  }
  RETURN_IF_ERROR(Explain(uri, manifest.status()));
  return CheckpointReader(uri, std::move(store), *std::move(manifest));
}

const v1::TensorEntry* CheckpointReader::Find(std::string_view name) const {
  const auto found =
      std::partition_point(manifest_.tensors().begin(), manifest_.tensors().end(),
                           [name](const v1::TensorEntry& tensor) { return tensor.name() < name; });
  return found != manifest_.tensors().end() && found->name() == name ? &*found : nullptr;
}

absl::Status CheckpointReader::VerifyHeaders() const {
  return ParallelFor(manifest_.files_size(), store_->parallel_reads(), [&](int, int64_t file) {
    return Explain(uri_, VerifyHeader(*store_, manifest_.files(static_cast<int>(file))));
  });
}

absl::Status CheckpointReader::ReadChunk(const v1::TensorEntry& tensor, const v1::Chunk& chunk,
                                         std::span<char> into) const {
  RETURN_IF_ERROR(Explain(uri_, store_->Read(chunk.file(), chunk.file_offset(), into)));
  if (Checksum({into.data(), into.size()}) == chunk.checksum()) return absl::OkStatus();
  return Explain(uri_, absl::DataLossError(absl::StrCat(tensor.name(), " in ", chunk.file(),
                                                        " does not match its checksum")));
}

absl::Status CheckpointReader::ReadAll(Place place, Take take,
                                       absl::FunctionRef<bool(int)> wanted) const {
  RETURN_IF_ERROR(VerifyHeaders());
  std::vector<std::pair<int, const v1::Chunk*>> chunks;
  for (int tensor = 0; tensor < manifest_.tensors_size(); ++tensor) {
    if (!wanted(tensor)) continue;
    for (const v1::Chunk& chunk : manifest_.tensors(tensor).chunks())
      chunks.emplace_back(tensor, &chunk);
  }
  std::vector<std::vector<char>> buffers(store_->parallel_reads());
  std::mutex callers_turn;
  return ParallelFor(std::ssize(chunks), store_->parallel_reads(), [&](int lane, int64_t index) {
    const auto [tensor, chunk] = chunks[index];
    std::unique_lock lock(callers_turn);
    std::span<char> into = place(tensor, *chunk);
    lock.unlock();
    if (!into.empty()) return ReadChunk(manifest_.tensors(tensor), *chunk, into);
    buffers[lane].resize(std::max<size_t>(buffers[lane].size(), chunk->size()));
    into = std::span(buffers[lane]).first(chunk->size());
    RETURN_IF_ERROR(ReadChunk(manifest_.tensors(tensor), *chunk, into));
    lock.lock();
    take(tensor, *chunk, into);
    return absl::OkStatus();
  });
}

absl::Status CheckpointReader::VerifyAll(const ByteProgress& progress) const {
  int64_t total = 0;
  for (const v1::FileEntry& file : manifest_.files()) total += file.size() - file.header_size();
  int64_t done = 0;
  return ReadAll([](int, const v1::Chunk&) { return std::span<char>(); },
                 [&](int, const v1::Chunk& chunk, std::span<const char>) {
                   if (progress) progress(done += chunk.size(), total);
                 });
}

}  // namespace ballast
