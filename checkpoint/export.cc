#include "checkpoint/export.h"

#include <algorithm>

#include "checkpoint/manifest.h"
#include "checkpoint/modules.h"
#include "checkpoint/torch_types.h"
#include "common/files.h"
#include "common/status.h"

namespace ballast {

absl::StatusOr<int> ExportSafetensors(const CheckpointReader& checkpoint, std::string_view prefix,
                                      const std::filesystem::path& out) {
  if (const auto extra = ExtraEntriesOf(checkpoint.manifest(), prefix); !extra.empty()) {
    return absl::FailedPreconditionError(
        extra.begin()->first +
        " is no tensor, so safetensors cannot hold it. Export to a .pt file");
  }
  std::vector<const v1::TensorEntry*> tensors;
  for (const v1::TensorEntry& tensor : checkpoint.manifest().tensors()) {
    if (tensor.name().starts_with(prefix)) tensors.push_back(&tensor);
  }
  if (tensors.empty()) {
    return absl::NotFoundError(
        absl::StrCat("checkpoint ", checkpoint.uri(), " has no tensors under ", prefix));
  }
  std::ranges::stable_sort(tensors, std::greater(), [](const v1::TensorEntry* tensor) {
    return ElementSize(tensor->dtype());
  });
  std::vector<TensorInfo> entries;
  for (const v1::TensorEntry* tensor : tensors) {
    if (const TorchType& type = *FindTorchType(tensor->dtype()); !type.in_newest_safetensors) {
      return absl::FailedPreconditionError(absl::StrCat(
          tensor->name(), " is ", type.name, ", which safetensors lacks. Export to a .pt file"));
    }
    entries.push_back(InfoOf(*tensor));
    entries.back().name.erase(0, prefix.size());
  }

  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(out));
  RETURN_IF_ERROR(file.Append(EncodeHeader(entries, {{"format", "pt"}}, Spelling::kExact)));
  std::string buffer;
  for (const v1::TensorEntry* tensor : tensors) {
    for (const v1::Chunk& chunk : tensor->chunks()) {
      buffer.resize(chunk.size());
      RETURN_IF_ERROR(checkpoint.ReadChunk(*tensor, chunk, buffer));
      RETURN_IF_ERROR(file.Append(buffer));
    }
  }
  RETURN_IF_ERROR(file.Commit());
  return static_cast<int>(tensors.size());
}

}  // namespace ballast
