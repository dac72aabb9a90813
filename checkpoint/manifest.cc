#include "checkpoint/manifest.h"

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/json/json.h>

#include <set>

#include "checkpoint/checksum.h"
#include "common/proto.h"
#include "common/status.h"

namespace ballast {
namespace {

// The manifest's own checksum is the first field of that name in its text.
constexpr std::string_view kChecksumKey = R"("checksum": ")";

absl::Status Damaged(std::string_view problem) {
  return absl::DataLossError(absl::StrCat(kManifestName, " ", problem));
}

std::string TensorChecksum(const v1::TensorEntry& tensor) {
  std::string checksums;
  for (const v1::Chunk& chunk : tensor.chunks()) checksums += chunk.checksum();
  return Checksum(checksums);
}

std::string Digest(const v1::Manifest& manifest) {
  std::string lines;
  for (const v1::TensorEntry& tensor : manifest.tensors()) {
    absl::StrAppend(&lines, tensor.name(), "\n", InfoOf(tensor).Type(), "\n", tensor.checksum(),
                    "\n");
  }
  return Checksum(lines);
}

absl::Status CheckOwnChecksum(std::string text) {
  const size_t key = text.find(kChecksumKey);
  if (key == std::string::npos) return Damaged("has no checksum");
  const size_t digits = key + kChecksumKey.size();
  const std::string stated = text.substr(digits, kChecksumDigits);
  text.replace(digits, kChecksumDigits, kChecksumDigits, '0');
  return stated == Checksum(text) ? absl::OkStatus() : Damaged("does not match its checksum");
}

bool ChunksCover(const v1::TensorEntry& tensor, const std::set<std::string>& files) {
  const absl::StatusOr<int64_t> size = ByteSize(InfoOf(tensor));
  if (!size.ok()) return false;
  int64_t covered = 0;
  for (const v1::Chunk& chunk : tensor.chunks()) {
    if (chunk.start() != covered || chunk.size() != std::min(kChunkBytes, *size - covered) ||
        chunk.file_offset() < 0 || !files.contains(chunk.file())) {
      return false;
    }
    covered += chunk.size();
  }
  return covered == *size;
}

// A checksum shows that the text is what was written. This shows that it is safe to act on.
absl::Status CheckStructure(const v1::Manifest& manifest) {
  std::set<std::string> files;
  for (const v1::FileEntry& file : manifest.files()) {
    if (absl::StrContains(file.name(), '/') || !file.name().ends_with(".safetensors") ||
        file.header_size() < 0 || file.header_size() > std::min(file.size(), kMaxManifestBytes) ||
        !files.insert(file.name()).second) {
      return Damaged("has a bad entry for the file " + file.name());
    }
  }
  std::string_view previous;
  for (const v1::TensorEntry& tensor : manifest.tensors()) {
    if (tensor.name() <= previous || !ChunksCover(tensor, files) ||
        tensor.checksum() != TensorChecksum(tensor)) {
      return Damaged("has a bad entry for the tensor " + tensor.name());
    }
    previous = tensor.name();
  }
  if (manifest.progress().step() < 0 || manifest.progress().position() < 0) {
    return Damaged("has a negative step or position");
  }
  return manifest.digest() == Digest(manifest) ? absl::OkStatus() : Damaged("has a wrong digest");
}

}  // namespace

TensorInfo InfoOf(const v1::TensorEntry& tensor) {
  return {tensor.name(), tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}};
}

void Seal(v1::Manifest& manifest) {
  for (v1::TensorEntry& tensor : *manifest.mutable_tensors()) {
    tensor.set_checksum(TensorChecksum(tensor));
  }
  manifest.set_digest(Digest(manifest));
}

std::string EncodeManifest(v1::Manifest manifest) {
  manifest.set_checksum(std::string(kChecksumDigits, '0'));
  std::string text = ToJson(manifest, /*all_fields=*/false);
  text.replace(text.find(kChecksumKey) + kChecksumKey.size(), kChecksumDigits, Checksum(text));
  return text;
}

absl::StatusOr<v1::Manifest> DecodeManifest(std::string text) {
  v1::Manifest manifest;
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  const bool parsed = google::protobuf::json::JsonStringToMessage(text, &manifest, options).ok();
  RETURN_IF_ERROR(CheckOwnChecksum(std::move(text)));
  if (manifest.format_version() > kCheckpointFormat) {
    return absl::UnimplementedError(absl::StrFormat(
        "it has format version %d, and this release reads up to version %d. Upgrade Ballast",
        manifest.format_version(), kCheckpointFormat));
  }
  if (!parsed || manifest.format_version() < 1) return Damaged("is not a Ballast manifest");
  RETURN_IF_ERROR(CheckStructure(manifest));
  return manifest;
}

v1::Checkpoint Summarize(const std::string& uri, const v1::Manifest& manifest) {
  v1::Checkpoint summary;
  summary.set_uri(uri);
  summary.set_step(manifest.progress().step());
  summary.set_digest(manifest.digest());
  for (const v1::FileEntry& file : manifest.files()) {
    summary.set_size_bytes(summary.size_bytes() + file.size());
  }
  return summary;
}

}  // namespace ballast
