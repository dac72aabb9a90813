#include "checkpoint/import/dcp_folder.h"

#include <absl/strings/match.h>

#include "checkpoint/import/dcp_tree.h"
#include "checkpoint/import/torch_tensor.h"
#include "common/status.h"

namespace ballast::dcp {
namespace {

using pickle::Value;

// Room for a number in a torch.save file.
constexpr int64_t kSmallValueBytes = 4096;

// Of the values that are no tensors, few are of use. A data loader's state may be large.
bool IsWanted(const Leaf& leaf) {
  if (absl::StrContains(leaf.info.name, "_extra_state")) return true;
  if (IsOptimizerSetting(leaf.path)) return false;
  return leaf.chunks[0].length <= kSmallValueBytes ||
         absl::StrContains(leaf.info.name, "param_groups");
}

absl::StatusOr<std::vector<Leaf>> ReadMetadata(const OpenFile& open) {
  const absl::StatusOr<Blob> blob = open(kMetadataName);
  if (absl::IsNotFound(blob.status())) {
    if (open("__0.metadata").ok()) {
      return absl::InvalidArgumentError(
          "it was saved with use_collectives=False, so each rank has a checkpoint of its own. "
          "Load it in PyTorch and save it without that");
    }
    return absl::NotFoundError(
        "it has .distcp files and no .metadata, which is written last. The save did not finish, "
        "or a copy skipped that hidden file");
  }
  RETURN_IF_ERROR(blob.status());
  if (blob->size > pickle::kMaxBytes) {
    return absl::InvalidArgumentError(".metadata is past the limit of 128 MiB");
  }
  std::string bytes(blob->size, '\0');
  RETURN_IF_ERROR(blob->read(0, bytes));
  absl::StatusOr<std::vector<Leaf>> leaves = ParseMetadata(bytes);
  RETURN_IF_ERROR(Annotate(leaves.status(), kMetadataName));
  return leaves;
}

class Folder : public std::enable_shared_from_this<Folder> {
 public:
  Folder(std::vector<Leaf> leaves, ChunkReader reader)
      : leaves_(std::move(leaves)), reader_(std::move(reader)) {}

  absl::StatusOr<const Value*> ReadValues() {
    std::vector<PlacedValue> values;
    for (const Leaf& leaf : leaves_) {
      const absl::StatusOr<const Value*> value = ValueOf(leaf);
      RETURN_IF_ERROR(Annotate(value.status(), leaf.info.name));
      values.push_back({leaf.path, *value});
    }
    return BuildTree(std::move(values), arena_);
  }

  absl::StatusOr<StoredTensor> Open(const Value& value, std::string name) {
    if (const auto found = pickled_.find(&value); found != pickled_.end()) {
      return OpenTensor(found->second, value, std::move(name));
    }
    const Leaf* leaf = chunked_.at(&value);
    return StoredTensor{{std::move(name), leaf->info.dtype, leaf->info.shape},
                        [self = shared_from_this(), leaf](int64_t start, std::span<char> into) {
                          return self->reader_.Read(*leaf, start, into);
                        }};
  }

 private:
  absl::StatusOr<const Value*> ValueOf(const Leaf& leaf) {
    if (!leaf.info.dtype.empty()) {
      Value& tensor = arena_.emplace_back(Value::Kind::kCall);
      tensor.callee = &tensor_class_;
      chunked_[&tensor] = &leaf;
      return &tensor;
    }
    // It stands for some object.
    if (!IsWanted(leaf)) return &arena_.emplace_back(Value::Kind::kCall);
    const absl::StatusOr<std::shared_ptr<TorchFile>> file = reader_.OpenChunk(leaf.chunks[0]);
    RETURN_IF_ERROR(Annotate(file.status(), leaf.chunks[0].file));
    pickled_values_ += (*file)->values().size();
    if (pickled_values_ > pickle::kMaxValues) {
      return absl::InvalidArgumentError("it is past the limit of 5,000,000 values");
    }
    for (const Value& each : (*file)->values()) {
      if (IsTensor(each)) pickled_[&each] = *file;
    }
    return &files_.emplace_back(*file)->root();
  }

  const std::vector<Leaf> leaves_;
  ChunkReader reader_;
  const Value tensor_class_{.kind = Value::Kind::kGlobal, .text = std::string(kChunkedTensorClass)};
  pickle::Arena arena_;
  std::vector<std::shared_ptr<TorchFile>> files_;
  size_t pickled_values_ = 0;
  std::map<const Value*, const Leaf*> chunked_;
  // Tensors inside other values, such as a tuple.
  std::map<const Value*, std::shared_ptr<TorchFile>> pickled_;
};

}  // namespace

bool Recognises(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return name == kMetadataName || name.ends_with(".distcp");
  });
}

absl::StatusOr<SavedObject> OpenFolder(const OpenFile& open) {
  ASSIGN_OR_RETURN(std::vector<Leaf> leaves, ReadMetadata(open));
  ASSIGN_OR_RETURN(ChunkReader reader, ChunkReader::Open(leaves, open));
  const auto folder = std::make_shared<Folder>(std::move(leaves), std::move(reader));
  ASSIGN_OR_RETURN(const Value* root, folder->ReadValues());
  return SavedObject{root, [folder](const Value& value, std::string name) {
                       return folder->Open(value, std::move(name));
                     }};
}

}  // namespace ballast::dcp
