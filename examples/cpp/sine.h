// The model and the data of the two examples.
#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "worker/task.h"

struct Net : torch::nn::Module {
  torch::nn::Linear in = register_module("in", torch::nn::Linear(1, 64));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(64));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(64, 1));

  ballast::Loss Loss(const ballast::Batch& batch) {
    return {.total = (out(norm(in(batch[0])).relu()) - batch[1]).square().sum()};
  }
};

class Sine final : public ballast::Dataset {
 public:
  int64_t size() const override { return 1000; }

  ballast::Batch Load(std::span<const ballast::Sample> samples) const override {
    std::vector<float> angles;
    for (const ballast::Sample& sample : samples)
      angles.push_back(static_cast<float>(sample.index) / 160);
    const at::Tensor inputs = torch::tensor(angles).unsqueeze(1);
    return {inputs, inputs.sin()};
  }
};
