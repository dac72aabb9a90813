// All that needs CUDA is in a library of its own, so that the engine loads without it.

#include <dlfcn.h>

#include "worker/engine/device/device.h"
#include "worker/interface/errors.h"

namespace ballast {

std::unique_ptr<Device> OpenGpu() {
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
    throw PermanentError(
        "it was given a GPU, and its PyTorch was built without CUDA. Install one with CUDA, or set "
        "`device: cpu`");
  }
  // It is found beside the engine.
  void* const library = dlopen("libballast_cuda.so", RTLD_NOW);
  void* const open = library != nullptr ? dlsym(library, "OpenCudaDevice") : nullptr;
  if (open == nullptr) {
    throw PermanentError(
        std::string(
            "Ballast's CUDA library does not load beside this PyTorch. Build Ballast for it: ") +
        dlerror());
  }
  return std::unique_ptr<Device>(reinterpret_cast<Device* (*)()>(open)());
}

}  // namespace ballast
