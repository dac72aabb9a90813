#pragma once

#include <ATen/Context.h>

namespace ballast {

// The process-wide switches that a model may flip for a part of its forward pass, as sdpa_kernel
// and cudnn.flags do. A replica that yields there must not leave them flipped for the next.
class KernelChoices {
 public:
  // Puts them back as they were when this was made.
  void Restore() const {
    at::Context& context = at::globalContext();
    context.setSDPUseFlash(flash_);
    context.setSDPUseMemEfficient(efficient_);
    context.setSDPUseMath(math_);
    context.setSDPUseCuDNN(cudnn_attention_);
    context.setUserEnabledCuDNN(cudnn_);
    context.setBenchmarkCuDNN(benchmark_);
    context.setDeterministicCuDNN(deterministic_);
    context.setUserEnabledMkldnn(mkldnn_);
  }

 private:
  bool flash_ = at::globalContext().userEnabledFlashSDP();
  bool efficient_ = at::globalContext().userEnabledMemEfficientSDP();
  bool math_ = at::globalContext().userEnabledMathSDP();
  bool cudnn_attention_ = at::globalContext().userEnabledCuDNNSDP();
  bool cudnn_ = at::globalContext().userEnabledCuDNN();
  bool benchmark_ = at::globalContext().benchmarkCuDNN();
  bool deterministic_ = at::globalContext().deterministicCuDNN();
  bool mkldnn_ = at::globalContext().userEnabledMkldnn();
};

}  // namespace ballast
