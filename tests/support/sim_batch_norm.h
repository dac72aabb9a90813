#pragma once

namespace ballast {

// CPU stand-ins for the five BatchNorm operators that only CUDA has. They refuse the types and
// layouts that CUDA's kernels refuse, and divide by zero where those do.
void InstallFusedBatchNorm();

}  // namespace ballast
