#pragma once

#include <torch/nn/module.h>

#include <memory>

#include "worker/models/image_data.h"

namespace ballast {

// Maps images to logits.
class Network : public torch::nn::Module {
 public:
  virtual at::Tensor Forward(const at::Tensor& images) = 0;
};

// Two hidden layers of 512.
std::shared_ptr<Network> MakeMlp(const ImageShape& shape);

// Two blocks of convolution, BatchNorm, ReLU and pooling, then a hidden layer of 128 with dropout.
std::shared_ptr<Network> MakeCnn(const ImageShape& shape, double dropout);

// With torchvision's tensor names. Grey images are repeated into three channels.
std::shared_ptr<Network> MakeResNet18(const ImageShape& shape);

// With a convolution's weight channels-last, so are its outputs, on which kernels are much faster.
inline void MakeChannelsLast(const at::Tensor& weight) {
  weight.set_data(weight.detach().clone(at::MemoryFormat::ChannelsLast));
}

}  // namespace ballast
