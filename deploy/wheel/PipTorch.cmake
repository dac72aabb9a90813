# Defines `torch`, and `torch_cuda` if it has CUDA, from the Python package at TORCH_ROOT. Torch's own
# CMake files want a whole CUDA toolkit, where the headers that pip installs beside it are enough.

add_library(torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(torch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)

if(NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  return()
endif()

# An image such as NVIDIA's has a toolkit in place of pip's packages.
file(GLOB folders ${TORCH_ROOT}/../nvidia/*/include)
set(cuda_includes "")
foreach(header cuda_runtime_api.h cublas_v2.h cusparse.h cusolverDn.h nccl.h)
  find_path(FOLDER_OF_${header} ${header} HINTS ${folders}
    PATHS $ENV{CUDA_HOME}/include /usr/local/cuda/include /usr/include NO_DEFAULT_PATH)
  if(NOT FOLDER_OF_${header})
    message(FATAL_ERROR "This PyTorch has CUDA, and ${header} is neither beside it nor under $CUDA_HOME")
  elseif(FOLDER_OF_${header} STREQUAL /usr/include)
    # That folder as a whole would hide the headers of the oldest glibc.
    file(CONFIGURE OUTPUT system/${header} CONTENT "#include \"/usr/include/${header}\"\n")
    list(APPEND cuda_includes ${CMAKE_CURRENT_BINARY_DIR}/system)
  else()
    list(APPEND cuda_includes ${FOLDER_OF_${header}})
  endif()
endforeach()

# It names no CUDA runtime, and so takes the one that PyTorch has loaded, of whichever version.
add_library(torch_cuda INTERFACE IMPORTED GLOBAL)
target_include_directories(torch_cuda INTERFACE ${cuda_includes} ${CUDA_HEADERS})
target_compile_definitions(torch_cuda INTERFACE USE_C10D_NCCL)
target_link_libraries(torch_cuda INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so)
