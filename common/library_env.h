// The variables that LibTorch, CUDA and NCCL read in a worker. Changing the environment is unsafe
// once threads exist, so the agent sets them before it starts the worker. Plain scripts get none.
#pragma once

#include <array>

namespace ballast {

struct LibraryVariable {
  const char* name;
  const char* value;
  // Whether it replaces a value that the user has set.
  bool overrides;
};

inline constexpr auto kCpuLibraryVariables = std::to_array<LibraryVariable>({
    // Huge pages make it quick to take on more replicas, and for a dead worker to be reaped.
    {.name = "THP_MEM_ALLOC_ENABLE", .value = "1", .overrides = false},
});

inline constexpr auto kGpuLibraryVariables = std::to_array<LibraryVariable>({
    // For deterministic cuBLAS, and for the flash-attn path of transformers.
    {.name = "CUBLAS_WORKSPACE_CONFIG", .value = ":4096:8", .overrides = false},
    {.name = "FLASH_ATTENTION_DETERMINISTIC", .value = "1", .overrides = false},
    // By default Torch's own watchdog ends the process on an error. With blocking waits it is not
    // started.
    {.name = "TORCH_NCCL_BLOCKING_WAIT", .value = "1", .overrides = true},
    {.name = "TORCH_NCCL_ASYNC_ERROR_HANDLING", .value = "0", .overrides = true},
    {.name = "TORCH_NCCL_ENABLE_MONITORING", .value = "0", .overrides = true},
    {.name = "TORCH_NCCL_DUMP_ON_TIMEOUT", .value = "0", .overrides = true},
    // The flight recorder keeps events that only that watchdog retires.
    {.name = "TORCH_FR_BUFFER_SIZE", .value = "0", .overrides = true},
    // Connect at the start, not inside a step's collectives.
    {.name = "NCCL_RUNTIME_CONNECT", .value = "0", .overrides = true},
    // How long a connection whose peer has died keeps its abandoned thread.
    {.name = "TORCH_NCCL_NONBLOCKING_TIMEOUT", .value = "600", .overrides = false},
});

}  // namespace ballast
