#pragma once

#include <functional>
#include <memory>
#include <string>

#include "worker/task.h"

namespace ballast {

// Tells the user of something in the data. Any thread may call it.
using Warn = std::function<void(const std::string& message)>;

struct ImageShape {
  int64_t channels = 0;
  int64_t height = 0;
  int64_t width = 0;
  int64_t classes = 0;
};

// Labelled images. A batch is {float32 images in NCHW, int64 labels}.
struct ImageData {
  ImageShape shape;
  std::unique_ptr<Dataset> training;
  // May be null.
  std::unique_ptr<Dataset> evaluation;
};

}  // namespace ballast
