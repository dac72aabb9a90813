#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>

namespace ballast {

struct Image {
  // RGB bytes, of shape [height, width, 3].
  at::Tensor pixels;
  // Whether 16-bit grey had values above 255, which Pillow takes for white.
  bool clipped = false;
};

// Decodes a JPEG or PNG file, whatever its name says, to the values that torchvision's ImageFolder
// gives. Throws PermanentError, naming the file, if it cannot be read whole or has over 100 million
// pixels.
Image ReadImage(const std::filesystem::path& path);

}  // namespace ballast
