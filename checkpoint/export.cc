#include "checkpoint/export.h"

#include <algorithm>

#include "checkpoint/manifest.h"
#include "checkpoint/modules.h"
#include "checkpoint/torch_types.h"
#include "common/files.h"
#include "common/status.h"

namespace ballast {
namespace {

// Each under the name that it gets in the file.
using Exported = std::vector<std::pair<std::string, const v1::TensorEntry*>>;

absl::StatusOr<int> WriteSafetensors(const CheckpointReader& checkpoint, Exported tensors,
                                     const std::filesystem::path& out) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& each) { return ElementSize(each.second->dtype()); });
  std::vector<TensorInfo> entries;
  for (const auto& [name, tensor] : tensors) {
    if (const TorchType& type = *FindTorchType(tensor->dtype()); !type.in_newest_safetensors) {
      return absl::FailedPreconditionError(absl::StrCat(
          tensor->name(), " is ", type.name, ", which safetensors lacks. Export to a .pt file"));
    }
    entries.push_back(InfoOf(*tensor));
    entries.back().name = name;
  }

  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(out));
  RETURN_IF_ERROR(file.Append(EncodeHeader(entries, {{"format", "pt"}}, Spelling::kExact)));
  std::string buffer;
  for (const auto& [name, tensor] : tensors) {
    for (const v1::Chunk& chunk : tensor->chunks()) {
      buffer.resize(chunk.size());
      RETURN_IF_ERROR(checkpoint.ReadChunk(*tensor, chunk, buffer));
      RETURN_IF_ERROR(file.Append(buffer));
    }
  }
  RETURN_IF_ERROR(file.Commit());
  return static_cast<int>(tensors.size());
}

}  // namespace

absl::StatusOr<int> ExportSafetensors(const CheckpointReader& checkpoint, std::string_view prefix,
                                      const std::filesystem::path& out) {
  if (const auto extra = ExtraEntriesOf(checkpoint.manifest(), prefix); !extra.empty()) {
    return absl::FailedPreconditionError(
        extra.begin()->first +
        " is no tensor, so safetensors cannot hold it. Export to a .pt file");
  }
  Exported tensors;
  for (const v1::TensorEntry& tensor : checkpoint.manifest().tensors()) {
    if (!tensor.name().starts_with(prefix)) continue;
    tensors.emplace_back(tensor.name().substr(prefix.size()), &tensor);
  }
  if (tensors.empty()) {
    return absl::NotFoundError(
        absl::StrCat("checkpoint ", checkpoint.uri(), " has no tensors under ", prefix));
  }
  return WriteSafetensors(checkpoint, std::move(tensors), out);
}

absl::StatusOr<int> ExportPretrained(const CheckpointReader& checkpoint, std::string_view prefix,
                                     const Pretrained& model, const std::filesystem::path& out) {
  Pretrained::Names names = model.tensors;
  names.insert(model.base_tensors.begin(), model.base_tensors.end());
  Exported tensors;
  for (const auto& [name, key] : names) {
    const v1::TensorEntry* tensor = checkpoint.Find(absl::StrCat(prefix, key));
    if (tensor == nullptr) {
      return absl::NotFoundError(
          absl::StrCat("checkpoint ", checkpoint.uri(), " has no tensor ", prefix, key));
    }
    tensors.emplace_back(name, tensor);
  }
  // The libraries might open an earlier model's files in place of these.
  ASSIGN_OR_RETURN(const std::vector<std::string> present, OpenFolderStore(out)->List());
  if (!present.empty()) {
    return absl::AlreadyExistsError(out.string() + " is not empty. Name a new folder");
  }
  RETURN_IF_ERROR(MakeFolders(out));
  const char* weights = model.is_adapter() ? kAdapterWeightsName : "model.safetensors";
  ASSIGN_OR_RETURN(const int count,
                   WriteSafetensors(checkpoint, std::move(tensors), out / weights));
  for (const auto& [name, text] : model.files) {
    RETURN_IF_ERROR(WriteFileAtomically(out / name, text));
  }
  return count;
}

}  // namespace ballast
