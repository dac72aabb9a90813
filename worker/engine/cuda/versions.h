#pragma once

namespace ballast {

// "CUDA 13.0, cuBLAS 13.1.0, cuDNN 9.15.1", of the libraries that PyTorch has loaded. It needs
// no GPU.
extern "C" const char* CudaLibraryVersions();

}  // namespace ballast
