#include "worker/engine/cuda/versions.h"

#include <dlfcn.h>

#include <array>
#include <format>
#include <string>

namespace ballast {
namespace {

// Through PyTorch's own library, so that Ballast links none of them and finds the ones that it
// uses.
template <typename Function>
Function* Find(const char* name) {
  void* const torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return torch == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(torch, name));
}

// Their GetProperty takes 0, 1 and 2 for the three parts.
std::string VersionFrom(const char* get_property) {
  const auto get = Find<int(int, int*)>(get_property);
  std::array<int, 3> parts{};
  for (int i = 0; i < std::ssize(parts); ++i) {
    if (get == nullptr || get(i, &parts[i]) != 0) return "unknown";
  }
  return std::format("{}.{}.{}", parts[0], parts[1], parts[2]);
}

std::string RuntimeVersion() {
  const auto get = Find<int(int*)>("cudaRuntimeGetVersion");
  int version = 0;
  if (get == nullptr || get(&version) != 0) return "unknown";
  return std::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

const char* CudaLibraryVersions() {
  static const std::string kVersions =
      std::format("CUDA {}, cuBLAS {}, cuDNN {}", RuntimeVersion(),
                  VersionFrom("cublasGetProperty"), VersionFrom("cudnnGetProperty"));
  return kVersions.c_str();
}

}  // namespace ballast
