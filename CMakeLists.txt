cmake_minimum_required(VERSION 3.25)
project(ballast VERSION 0.1.0 LANGUAGES CXX)

option(BALLAST_WORKER "Build the worker, the only part that needs LibTorch" ON)
option(BALLAST_TESTS "Build the tests" ON)
set(BALLAST_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")

include(cmake/Targets.cmake)

# Protobuf and gRPC go first: Torch would otherwise find Protobuf its own way.
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

add_custom_target(programs)
add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(spec)
add_subdirectory(checkpoint)
add_subdirectory(server)
add_subdirectory(client)
if(BALLAST_WORKER)
  add_subdirectory(worker)
endif()
if(BALLAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
