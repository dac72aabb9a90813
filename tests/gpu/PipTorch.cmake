# Defines the target `torch` from the PyTorch that python3 imports. Torch's own CMake files want a whole
# CUDA toolkit, where the headers and libraries that pip installs beside it are enough.

find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').origin)"
  OUTPUT_VARIABLE torch_init OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET torch_init PARENT_PATH torch_root)
cmake_path(GET torch_root PARENT_PATH site)

add_library(torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch INTERFACE
  ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(torch INTERFACE ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
target_link_options(torch INTERFACE LINKER:--allow-shlib-undefined)

if(EXISTS ${torch_root}/lib/libtorch_cuda.so)
  add_library(torch_cuda INTERFACE IMPORTED GLOBAL)
  file(GLOB cuda_includes ${site}/nvidia/*/include)
  # The compiler's own headers, such as crt/host_defines.h, come with Triton or with a toolkit.
  find_path(CUDA_CRT crt/host_defines.h REQUIRED
    HINTS ${cuda_includes} ${site}/triton/backends/nvidia/include /usr/local/cuda/include)
  find_path(CUDA_CCCL nv/target HINTS ${cuda_includes} /usr/local/cuda/include)
  if(NOT CUDA_CCCL)
    message(FATAL_ERROR "CUDA's headers need <nv/target>: pip install nvidia-cuda-cccl-cu12")
  endif()
  file(GLOB cudart ${site}/nvidia/*/lib/libcudart.so.*)
  target_include_directories(torch INTERFACE ${cuda_includes} ${CUDA_CRT} ${CUDA_CCCL})
  target_compile_definitions(torch INTERFACE USE_C10D_NCCL)
  target_link_libraries(torch INTERFACE
    ${torch_root}/lib/libtorch_cuda.so ${torch_root}/lib/libc10_cuda.so ${cudart})
endif()
