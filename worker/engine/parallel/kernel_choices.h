#pragma once

#include <ATen/Context.h>

#include <array>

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
    for (const Float32& each : float32_) each.Restore();
  }

 private:
  using Backend = at::Float32Backend;
  using Op = at::Float32Op;

  // Whether an operator on float32 may use TF32 or bfloat16.
  struct Float32 {
    void Restore() const {
      at::Context& context = at::globalContext();
      if (context.float32Precision(backend, op) == precision) return;
      // Torch has older switches too, which it refuses to read unless they agree.
      const bool tf32 = precision == at::Float32Precision::TF32;
      if (backend == Backend::CUDA && op == Op::CONV) context.setAllowTF32CuDNN(tf32);
      if (backend == Backend::CUDA && op == Op::MATMUL) context.setAllowTF32CuBLAS(tf32);
      context.setFloat32Precision(backend, op, precision);
    }

    Backend backend;
    Op op;
    at::Float32Precision precision = at::globalContext().float32Precision(backend, op);
  };

  std::array<Float32, 6> float32_ = {{{Backend::CUDA, Op::CONV},
                                      {Backend::CUDA, Op::RNN},
                                      {Backend::CUDA, Op::MATMUL},
                                      {Backend::MKLDNN, Op::CONV},
                                      {Backend::MKLDNN, Op::RNN},
                                      {Backend::MKLDNN, Op::MATMUL}}};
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
