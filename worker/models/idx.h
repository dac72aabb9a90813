#pragma once

#include <filesystem>
#include <memory>

#include "worker/models/image_data.h"

namespace ballast {

// Whether the folder has a training set in MNIST's layout, gzipped or not.
bool HasIdxFiles(const std::filesystem::path& folder);

// Reads train-* for training and, if they are there, t10k-* for evaluation. Pixels go from 0 to 1.
ImageData ReadIdx(const std::filesystem::path& folder);

}  // namespace ballast
