// SyncBatchNorm in the fused operators that ATen has for GPUs, and that PyTorch's own is made of.
#pragma once

#include "worker/engine/parallel/batch_norm_call.h"

namespace ballast {

// Every replica gives the same answer.
bool CanFuse(const at::Tensor& input, const BatchNormCall& call);

at::Tensor FusedBatchNorm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                          const std::optional<at::Tensor>& bias, const BatchNormCall& call);

}  // namespace ballast
