// Tensors in a torch.save file.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/import/torch_file.h"

namespace ballast {

// Of any kind, even one that OpenTensor refuses.
bool IsTensor(const pickle::Value& value);

// Checks that the tensor lies within its storage. Its device does not matter.
absl::StatusOr<StoredTensor> OpenTensor(const std::shared_ptr<TorchFile>& file,
                                        const pickle::Value& value, std::string name);

}  // namespace ballast
