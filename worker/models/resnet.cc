#include <ATen/ATen.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "worker/models/networks.h"

namespace ballast {
namespace {

namespace nn = torch::nn;

nn::Conv2d Convolution(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
  nn::Conv2d layer(
      nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
  nn::init::kaiming_normal_(layer->weight, 0, torch::kFanOut, torch::kReLU);
  MakeChannelsLast(layer->weight);
  return layer;
}

class BasicBlock final : public nn::Module {
 public:
  BasicBlock(int64_t in, int64_t out)
      : conv1_(register_module("conv1", Convolution(in, out, 3, in == out ? 1 : 2))),
        bn1_(register_module("bn1", nn::BatchNorm2d(out))),
        conv2_(register_module("conv2", Convolution(out, out, 3, 1))),
        bn2_(register_module("bn2", nn::BatchNorm2d(out))) {
    if (in == out) return;
    const auto downsample = register_module("downsample", std::make_shared<nn::Module>());
    shortcut_ = downsample->register_module("0", Convolution(in, out, 1, 2));
    shortcut_bn_ = downsample->register_module("1", nn::BatchNorm2d(out));
  }

  at::Tensor Forward(const at::Tensor& x) {
    const at::Tensor y = bn2_(conv2_(bn1_(conv1_(x)).relu_()));
    return (y + (shortcut_.is_empty() ? x : shortcut_bn_(shortcut_(x)))).relu_();
  }

 private:
  nn::Conv2d conv1_;
  nn::BatchNorm2d bn1_;
  nn::Conv2d conv2_;
  nn::BatchNorm2d bn2_;
  nn::Conv2d shortcut_{nullptr};
  nn::BatchNorm2d shortcut_bn_{nullptr};
};

class ResNet18 final : public Network {
 public:
  explicit ResNet18(int64_t classes)
      : conv1_(register_module("conv1", Convolution(3, 64, 7, 2))),
        bn1_(register_module("bn1", nn::BatchNorm2d(64))) {
    int64_t in = 64;
    for (int stage = 0; stage < 4; ++stage) {
      const auto layer =
          register_module("layer" + std::to_string(stage + 1), std::make_shared<nn::Module>());
      const int64_t out = 64 << stage;
      for (const char* name : {"0", "1"}) {
        blocks_.push_back(layer->register_module(name, std::make_shared<BasicBlock>(in, out)));
        in = out;
      }
    }
    fc_ = register_module("fc", nn::Linear(in, classes));
  }

  at::Tensor Forward(const at::Tensor& images) override {
    at::Tensor x = at::max_pool2d(bn1_(conv1_(images.expand({-1, 3, -1, -1}))).relu_(), 3, 2, 1);
    for (const auto& block : blocks_) x = block->Forward(x);
    // Not adaptive pooling, whose backward pass is not deterministic on a GPU.
    return fc_(x.mean({2, 3}));
  }

 private:
  nn::Conv2d conv1_;
  nn::BatchNorm2d bn1_;
  std::vector<std::shared_ptr<BasicBlock>> blocks_;
  nn::Linear fc_{nullptr};
};

}  // namespace

std::shared_ptr<Network> MakeResNet18(const ImageShape& shape) {
  return std::make_shared<ResNet18>(shape.classes);
}

}  // namespace ballast
