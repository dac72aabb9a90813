#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>

namespace ballast {

// Decodes a JPEG or PNG file, whatever its name says, to RGB bytes of shape [height, width, 3].
// Throws PermanentError, naming the file, if it cannot be read whole or has over 100 million
// pixels.
at::Tensor ReadImage(const std::filesystem::path& path);

}  // namespace ballast
