#include "checkpoint/writer.h"

#include <algorithm>
#include <array>

#include "checkpoint/checksum.h"
#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "common/status.h"

namespace ballast {
namespace {

absl::Status CollectChecksums(Store& store, const Plan& plan, int file, v1::Manifest& manifest) {
  v1::FileEntry& entry = *manifest.mutable_files(file);
  std::string header(entry.header_size(), '\0');
  RETURN_IF_ERROR(store.Read(entry.name(), 0, header));
  ASSIGN_OR_RETURN(Metadata metadata, DecodeMetadata(header));
  std::string_view checksums = metadata[Plan::kChecksumsKey];
  if (checksums.size() != plan.pieces(file).size() * kChecksumDigits ||
      header != plan.Header(file, std::string(checksums))) {
    return absl::DataLossError(entry.name() + " was written for other tensors");
  }
  entry.set_header_checksum(Checksum(header));
  for (const Plan::Piece piece : plan.pieces(file)) {
    manifest.mutable_tensors(piece.tensor)
        ->mutable_chunks(piece.chunk)
        ->set_checksum(checksums.substr(0, kChecksumDigits));
    checksums.remove_prefix(kChecksumDigits);
  }
  return absl::OkStatus();
}

}  // namespace

std::string HeaderFor(const Plan& plan, int file, std::string_view data) {
  std::string checksums;
  std::string_view rest = data;
  for (const Plan::Piece piece : plan.pieces(file)) {
    checksums += Checksum(rest.substr(0, plan.chunk(piece).size()));
    rest.remove_prefix(plan.chunk(piece).size());
  }
  return plan.Header(file, checksums);
}

absl::Status WriteFile(Store& store, const Plan& plan, int file, std::string_view data) {
  const std::string header = HeaderFor(plan, file, data);
  return store.Put(plan.manifest().files(file).name(),
                   std::array<std::string_view, 2>{header, data});
}

absl::StatusOr<std::optional<v1::Manifest>> TryToComplete(Store& store, const Plan& plan,
                                                          const v1::Manifest& details,
                                                          const Store::OnProgress& on_progress) {
  ASSIGN_OR_RETURN(const std::vector<std::string> present, store.List());
  for (const v1::FileEntry& file : plan.manifest().files()) {
    if (!std::ranges::binary_search(present, file.name())) return std::nullopt;
  }
  v1::Manifest manifest = plan.manifest();
  manifest.MergeFrom(details);
  for (int file = 0; file < manifest.files_size(); ++file) {
    RETURN_IF_ERROR(CollectChecksums(store, plan, file, manifest));
    on_progress();
  }
  Seal(manifest);
  const std::string text = EncodeManifest(manifest);
  RETURN_IF_ERROR(store.Put(kManifestName, std::array<std::string_view, 1>{text}, on_progress));
  return manifest;
}

absl::StatusOr<std::optional<v1::Manifest>> FindManifest(Store& store) {
  // By listing, because a network file system remembers for a while that a name was missing.
  ASSIGN_OR_RETURN(const std::vector<std::string> present, store.List());
  if (!std::ranges::binary_search(present, std::string(kManifestName))) return std::nullopt;
  RETURN_IF_ERROR(store.Sync());
  return ReadManifest(store);
}

}  // namespace ballast
