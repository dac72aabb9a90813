#include <ATen/ATen.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "worker/models/networks.h"

namespace ballast {
namespace {

namespace nn = torch::nn;

class Mlp final : public Network {
 public:
  explicit Mlp(const ImageShape& shape)
      : fc1_(register_module("fc1", nn::Linear(shape.channels * shape.height * shape.width, 512))),
        fc2_(register_module("fc2", nn::Linear(512, 512))),
        fc3_(register_module("fc3", nn::Linear(512, shape.classes))) {}

  at::Tensor Forward(const at::Tensor& images) override {
    return fc3_(fc2_(fc1_(images.flatten(1)).relu_()).relu_());
  }

 private:
  nn::Linear fc1_, fc2_, fc3_;
};

class Cnn final : public Network {
 public:
  Cnn(const ImageShape& shape, double dropout)
      : conv1_(register_module("conv1", Convolution(shape.channels, 32))),
        bn1_(register_module("bn1", nn::BatchNorm2d(32))),
        conv2_(register_module("conv2", Convolution(32, 64))),
        bn2_(register_module("bn2", nn::BatchNorm2d(64))),
        fc1_(register_module("fc1", nn::Linear(64 * (shape.height / 4) * (shape.width / 4), 128))),
        fc2_(register_module("fc2", nn::Linear(128, shape.classes))),
        dropout_(dropout) {}

  at::Tensor Forward(const at::Tensor& images) override {
    at::Tensor x = at::max_pool2d(bn1_(conv1_(images)).relu_(), 2);
    x = at::max_pool2d(bn2_(conv2_(x)).relu_(), 2);
    return fc2_(at::dropout(fc1_(x.flatten(1)).relu_(), dropout_, is_training()));
  }

 private:
  static nn::Conv2d Convolution(int64_t in, int64_t out) {
    nn::Conv2d layer(nn::Conv2dOptions(in, out, 3).padding(1));
    MakeChannelsLast(layer->weight);
    return layer;
  }

  nn::Conv2d conv1_;
  nn::BatchNorm2d bn1_;
  nn::Conv2d conv2_;
  nn::BatchNorm2d bn2_;
  nn::Linear fc1_, fc2_;
  double dropout_;
};

}  // namespace

std::shared_ptr<Network> MakeMlp(const ImageShape& shape) { return std::make_shared<Mlp>(shape); }

std::shared_ptr<Network> MakeCnn(const ImageShape& shape, double dropout) {
  if (shape.height < 4 || shape.width < 4)
    throw PermanentError("cnn needs images of at least 4 x 4");
  return std::make_shared<Cnn>(shape, dropout);
}

}  // namespace ballast
