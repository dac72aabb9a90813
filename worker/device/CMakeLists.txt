ballast_headers(ballast_torch_headers DEPS torch HEADERS
  <condition_variable> <deque> <filesystem> <format> <future> <map> <set> <span> <thread>
  <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <torch/csrc/distributed/c10d/Backend.hpp>
  <torch/csrc/distributed/c10d/Store.hpp> <torch/library.h> <torch/nn/module.h>)

ballast_library(ballast_cancellation SOURCES cancellation.cc)

ballast_library(ballast_device
  SOURCES cpu.cc generators.cc gloo.cc group.cc staging.cc
  DEPS ballast_cancellation torch
  HEADERS_OF ballast_torch_headers)

# See gloo.cc.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT include/gloo/${header}.h CONTENT "")
endforeach()
target_include_directories(ballast_device SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)

# The only sources that need CUDA's headers.
if(TARGET torch_cuda)
  ballast_library(ballast_gpu SOURCES cuda.cc nccl.cc DEPS ballast_device)
else()
  ballast_library(ballast_gpu SOURCES no_cuda.cc DEPS ballast_device HEADERS_OF ballast_torch_headers)
endif()
