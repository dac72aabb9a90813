// Takes the place of cuda.cc in a build against a LibTorch without CUDA.

#include "worker/device/device.h"
#include "worker/task.h"

namespace ballast {

std::unique_ptr<Device> OpenGpu() {
  throw PermanentError(
      "it was given a GPU, and this program was built without CUDA. Build it with `./dev build "
      "--cuda`, or set `device: cpu`");
}

}  // namespace ballast
