#pragma once

#include <filesystem>

#include "worker/models/image_data.h"

namespace ballast {

// Reads ROOT/train/CLASS/... with ROOT/val or ROOT/test for evaluation, or else ROOT/CLASS/...
// alone. Classes are numbered in the order of their names, and files are read when they are needed.
//
// The transforms are ImageNet's usual ones: for training a random crop and flip, drawn from the
// sample's seed; for evaluation the centre. Both are resized to `size` and normalised.
ImageData ReadImageFolder(const std::filesystem::path& root, int64_t size);

}  // namespace ballast
