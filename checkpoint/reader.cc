#include "checkpoint/reader.h"

#include <absl/strings/str_format.h>

#include <algorithm>

#include "checkpoint/checksum.h"
#include "checkpoint/manifest.h"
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
  ASSIGN_OR_RETURN(const int64_t size, store.Size(kManifestName));
  if (size > kMaxManifestBytes) {
    return absl::DataLossError(absl::StrCat(kManifestName, " is past the limit of 256 MiB"));
  }
  std::string text(size, '\0');
  RETURN_IF_ERROR(store.Read(kManifestName, 0, text));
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
  for (const v1::FileEntry& file : manifest_.files()) {
    RETURN_IF_ERROR(Explain(uri_, VerifyHeader(*store_, file)));
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ReadChunk(const v1::TensorEntry& tensor, const v1::Chunk& chunk,
                                         std::span<char> into) const {
  RETURN_IF_ERROR(Explain(uri_, store_->Read(chunk.file(), chunk.file_offset(), into)));
  if (Checksum({into.data(), into.size()}) == chunk.checksum()) return absl::OkStatus();
  return Explain(uri_, absl::DataLossError(absl::StrCat(tensor.name(), " in ", chunk.file(),
                                                        " does not match its checksum")));
}

absl::Status CheckpointReader::VerifyAll() const {
  RETURN_IF_ERROR(VerifyHeaders());
  std::vector<char> buffer(kChunkBytes);
  for (const v1::TensorEntry& tensor : manifest_.tensors()) {
    for (const v1::Chunk& chunk : tensor.chunks()) {
      RETURN_IF_ERROR(ReadChunk(tensor, chunk, std::span(buffer).first(chunk.size())));
    }
  }
  return absl::OkStatus();
}

}  // namespace ballast
