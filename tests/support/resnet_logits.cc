// resnet-logits WEIGHTS: loads the stock resnet18 as init_from would, reads two ImageNet-sized
// images as float32 from standard input, and writes their logits.

#include <ATen/ATen.h>

#include <iostream>

#include "worker/engine/state/init_from.h"
#include "worker/interface/runtime.h"
#include "worker/models/networks.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const auto model = ballast::MakeResNet18({.channels = 3, .classes = 1000});
  ballast::NamedTensors tensors;
  for (const auto& all : {model->named_parameters(), model->named_buffers()}) {
    for (const auto& each : all) tensors.push_back({each.key(), each.value()});
  }
  ballast::LoadWeights(*ballast::runtime::OpenWeights({.path = argv[1]}), tensors);
  model->eval();

  const at::Tensor images = at::empty({2, 3, 224, 224});
  std::cin.read(static_cast<char*>(images.data_ptr()),
                static_cast<std::streamsize>(images.nbytes()));
  const at::Tensor logits = model->Forward(images).contiguous();
  std::cout.write(static_cast<const char*>(logits.data_ptr()),
                  static_cast<std::streamsize>(logits.nbytes()));
}
