#include "worker/engine/cuda/hash.h"

#include <ATen/ATen.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <cstring>
#include <format>

namespace ballast {
namespace {

constexpr int64_t kChunkBytes = 256 << 10;
constexpr unsigned kThreads = 512;
// A word's key is its tensor's place in the list, and below that its own in the tensor.
constexpr int kWordBits = 40;

// What one block hashes.
struct Chunk {
  const char* data;
  int64_t bytes;
  uint64_t first_key;
  int64_t* sum;
};

// A tensor's hash is the sum of Scramble(word + key x an odd constant) over its 8-byte words, and
// then its last bytes. Scramble is a bijection, so a change to one word always shows, and the sum
// is exact in any order.
//
// It is PTX, which the driver compiles, so that no build needs nvcc and every GPU is served.
constexpr char kKernel[] = R"(
.version 7.0
.target sm_60
.address_size 64

.visible .entry hash_chunks(.param .u64 chunks) {
  .reg .u64 chunk, data, bytes, key, out, words, items, i, stride, at, x, y, sum;
  .reg .u32 r, low, high, distance;
  .reg .pred done, whole, first;

  ld.param.u64 chunk, [chunks];
  mov.u32 r, %ctaid.x;
  mad.wide.u32 chunk, r, 32, chunk;
  ld.global.u64 data, [chunk];
  ld.global.u64 bytes, [chunk+8];
  ld.global.u64 key, [chunk+16];
  ld.global.u64 out, [chunk+24];
  shr.u64 words, bytes, 3;
  and.b64 items, bytes, 7;
  add.u64 items, items, words;
  mov.u32 r, %tid.x;
  cvt.u64.u32 i, r;
  mov.u32 r, %ntid.x;
  cvt.u64.u32 stride, r;
  mov.u64 sum, 0;

NEXT_ITEM:
  setp.ge.u64 done, i, items;
  @done bra SUM_WARP;
  // A word is at 8 x i, and a last byte at 7 x words + i.
  min.u64 at, i, words;
  mad.lo.u64 at, at, 7, i;
  add.u64 at, at, data;
  setp.lt.u64 whole, i, words;
  @whole ld.global.u64 x, [at];
  @!whole ld.global.u8 x, [at];
  add.u64 y, key, i;
  mad.lo.u64 x, y, 0x9e3779b97f4a7c15, x;
  shr.u64 y, x, 30;
  xor.b64 x, x, y;
  mul.lo.u64 x, x, 0xbf58476d1ce4e5b9;
  shr.u64 y, x, 27;
  xor.b64 x, x, y;
  mul.lo.u64 x, x, 0x94d049bb133111eb;
  shr.u64 y, x, 31;
  xor.b64 x, x, y;
  add.u64 sum, sum, x;
  add.u64 i, i, stride;
  bra NEXT_ITEM;

SUM_WARP:
  mov.u32 distance, 16;
NEXT_DISTANCE:
  mov.b64 {low, high}, sum;
  shfl.sync.bfly.b32 low, low, distance, 31, 0xffffffff;
  shfl.sync.bfly.b32 high, high, distance, 31, 0xffffffff;
  mov.b64 x, {low, high};
  add.u64 sum, sum, x;
  shr.u32 distance, distance, 1;
  setp.eq.u32 done, distance, 0;
  @!done bra NEXT_DISTANCE;

  mov.u32 r, %laneid;
  setp.eq.u32 first, r, 0;
  @first red.global.add.u64 [out], sum;
  ret;
}
)";

// PyTorch has loaded the driver. Linking to it would keep this library from loading without one.
template <typename Function>
auto DriverCall(const char* name) {
  auto* function = reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
  if (function == nullptr) throw std::runtime_error(std::format("the driver has no {}", name));
  return [function, name](auto... arguments) {
    if (const CUresult result = function(arguments...); result != CUDA_SUCCESS) {
      throw std::runtime_error(
          std::format("{} failed with CUDA error {}", name, static_cast<int>(result)));
    }
  };
}

CUfunction LoadKernel() {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  DriverCall<decltype(cuModuleLoadData)>("cuModuleLoadData")(&module, kKernel);
  DriverCall<decltype(cuModuleGetFunction)>("cuModuleGetFunction")(&kernel, module, "hash_chunks");
  return kernel;
}

void Launch(const std::vector<Chunk>& chunks, at::Device device) {
  const at::Tensor pinned = at::empty({std::ssize(chunks) * static_cast<int64_t>(sizeof(Chunk))},
                                      at::TensorOptions(at::kByte).pinned_memory(true));
  std::memcpy(pinned.data_ptr(), chunks.data(), pinned.nbytes());
  // This also makes the GPU's context the thread's, which the driver's calls need.
  const at::Tensor table = pinned.to(device, at::kByte, /*non_blocking=*/true);
  static auto* const kLoaded = LoadKernel();
  static const auto kLaunch = DriverCall<decltype(cuLaunchKernel)>("cuLaunchKernel");
  void* address = table.data_ptr();
  std::array<void*, 1> parameters = {static_cast<void*>(&address)};
  kLaunch(kLoaded, static_cast<unsigned>(chunks.size()), 1U, 1U, kThreads, 1U, 1U, 0U,
          c10::cuda::getCurrentCUDAStream(device.index()).stream(), parameters.data(), nullptr);
}

}  // namespace

at::Tensor HashOnGpu(const std::vector<at::Tensor>& tensors, at::Device device) {
  at::Tensor sums = at::zeros({std::ssize(tensors)}, at::TensorOptions(device).dtype(at::kLong));
  std::vector<at::Tensor> aligned_copies;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(tensors[i].const_data_ptr()) % 8 == 0;
    const at::Tensor& tensor =
        is_aligned ? tensors[i] : aligned_copies.emplace_back(tensors[i].clone());
    const auto total = static_cast<int64_t>(tensor.nbytes());
    for (int64_t start = 0; start < total; start += kChunkBytes) {
      chunks.push_back({.data = static_cast<const char*>(tensor.const_data_ptr()) + start,
                        .bytes = std::min(kChunkBytes, total - start),
                        .first_key = (i << kWordBits) + (start / 8) + 1,
                        .sum = sums.data_ptr<int64_t>() + i});
    }
  }
  if (!chunks.empty()) Launch(chunks, device);
  return sums;
}

}  // namespace ballast
