// What a C++ program gives Ballast to train: a model, data and a loss. See worker/run/main.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "worker/interface/errors.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace ballast {

struct Sample {
  int64_t index = 0;
  // For this sample's augmentation. It follows from the job's seed and the place in the stream.
  uint64_t seed = 0;
};

// The tensors of one micro-batch, such as {images, labels}.
using Batch = std::vector<at::Tensor>;

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  // Returns CPU tensors that depend on `samples` alone. It runs on several threads at once, so it
  // must not draw from Torch's global generator.
  virtual Batch Load(std::span<const Sample> samples) const = 0;
};

// The loss of one micro-batch. The step's loss is the sum of all totals over the sum of all
// weights.
struct Loss {
  // A sum over the samples or tokens, not a mean.
  at::Tensor total;
  // How many were summed. Leave it undefined for the number of samples.
  at::Tensor weight;
  // Further sums, reported over the same weight: the count of right answers gives the accuracy.
  std::map<std::string, at::Tensor> metrics;
};

// In a loss: every replica's tensor, joined in order along the first axis, with its gradient. In
// evaluation a batch stands by itself, and this returns what it is given.
at::Tensor Gather(const at::Tensor& tensor);

class Task {
 public:
  virtual ~Task() = default;

  // Called after seeding, once and then again for each replica. Make the model on the CPU: Ballast
  // moves what is registered. `options` has the worker's device and dtype, for any tensor that is
  // not.
  virtual std::shared_ptr<torch::nn::Module> MakeModel(const at::TensorOptions& options) const = 0;

  virtual const Dataset& training_data() const = 0;

  // Null for no evaluation.
  virtual const Dataset* evaluation_data() const { return nullptr; }

  // For training and for evaluation. `model` is from MakeModel, and `batch` is on its device.
  virtual Loss ComputeLoss(torch::nn::Module& model, const Batch& batch) const = 0;
};

}  // namespace ballast
