# The wheel's engine for one PyTorch: with its CUDA part, its Python module and the stock worker.
# build_wheel.py gives TORCH_ROOT, CUDA_HEADERS, RUNTIME_LIBRARY and OLDEST_LIBSTDCXX.
cmake_minimum_required(VERSION 3.25)
project(ballast_engine LANGUAGES CXX)

include(../../cmake/Targets.cmake)
include(PipTorch.cmake)
include(${BALLAST_ROOT}/python/Modules.cmake)
find_package(CLI11 CONFIG REQUIRED)

# It is built many times over and never incrementally, and most of a file's time is LibTorch's templates.
option(CMAKE_UNITY_BUILD "Compile each target as one source file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# The engine shares the system's libstdc++ with PyTorch, and that may be as old as GCC 7's. What
# this compiler needs beyond that is linked in privately. bundle.py checks that it has no state.
set(CMAKE_CXX_STANDARD_LIBRARIES "\"${OLDEST_LIBSTDCXX}\" -l:libstdc++.a -lm")
add_link_options(-nostdlib++ LINKER:--exclude-libs,libstdc++.a)

add_library(ballast_runtime SHARED IMPORTED)
set_target_properties(ballast_runtime PROPERTIES IMPORTED_LOCATION ${RUNTIME_LIBRARY})

add_subdirectory(${BALLAST_ROOT}/worker/engine engine)
add_subdirectory(${BALLAST_ROOT}/worker/models models)
ballast_engine_module(${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${TORCH_ROOT}/lib/libtorch_python.so)
# It brings in CUDA where PyTorch has it. That must happen before Torch first looks for it.
target_link_options(ballast-train PRIVATE
  LINKER:--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch.so,--pop-state)

install(TARGETS ballast_engine _engine ballast-train DESTINATION .)
if(TARGET ballast_cuda)
  install(TARGETS ballast_cuda DESTINATION .)
endif()
