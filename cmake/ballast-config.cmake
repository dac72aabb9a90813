# Gives ballast::worker and ballast::client. With COMPONENTS client, it needs no LibTorch.
include(CMakeFindDependencyMacro)

# Protobuf and gRPC go first: Torch would otherwise find Protobuf its own way.
find_dependency(Protobuf CONFIG)
find_dependency(gRPC CONFIG)
find_dependency(absl CONFIG)
find_dependency(AWSSDK COMPONENTS s3)
find_dependency(LibArchive)
find_dependency(nlohmann_json CONFIG)
find_dependency(OpenSSL)
find_dependency(yaml-cpp CONFIG)
if(NOT ballast_FIND_COMPONENTS STREQUAL client)
  find_dependency(Torch)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/ballast-targets.cmake)
