#pragma once

#include <memory>
#include <string>

#include "worker/models/image_data.h"
#include "worker/task.h"

namespace ballast {

struct ClassifierOptions {
  std::string model;
  std::string data;
  double dropout = 0.25;
  int image_size = 224;
  Warn warn = [](const std::string&) {};
};

// Image classification with a stock model: cross-entropy loss, and accuracy as a metric.
std::unique_ptr<Task> MakeClassifier(const ClassifierOptions& options);

}  // namespace ballast
