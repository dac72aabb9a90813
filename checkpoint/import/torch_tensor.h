// Tensors in a torch.save file.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/import/saved_object.h"
#include "checkpoint/import/torch_file.h"

namespace ballast {

// An object of this class stands for a tensor of a distributed checkpoint.
inline constexpr std::string_view kChunkedTensorClass =
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata";

// A shape, strides or offsets. An error completes a sentence about the tensor.
absl::StatusOr<std::vector<int64_t>> Naturals(const pickle::Value& list);

// "F32" for torch.float32. An unknown one keeps its name.
std::string DtypeOf(const pickle::Value& global);

// Of any kind, even one that OpenTensor refuses.
bool IsTensor(const pickle::Value& value);

// Checks that the tensor lies within its storage. Its device does not matter.
absl::StatusOr<StoredTensor> OpenTensor(const std::shared_ptr<TorchFile>& file,
                                        const pickle::Value& value, std::string name);

SavedObject ObjectOf(const std::shared_ptr<TorchFile>& file);

}  // namespace ballast
