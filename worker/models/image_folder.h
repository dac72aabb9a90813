#pragma once

#include <filesystem>

#include "worker/models/image_data.h"

namespace ballast {

// Reads what ListImages finds, and warns of what it leaves out. Files are read when they are
// needed.
//
// The transforms are ImageNet's usual ones: for training a random crop and flip, drawn from the
// sample's seed; for evaluation the centre. Both are resized to `size` and normalised.
ImageData ReadImageFolder(const std::filesystem::path& root, int64_t size, const Warn& warn);

}  // namespace ballast
