ballast_library(ballast_common
  SOURCES daemon.cc files.cc proto.cc rpc.cc spawn.cc text.cc
  DEPS ballast_proto absl::log absl::log_initialize absl::statusor absl::strings absl::synchronization
       absl::random_random absl::cleanup absl::check absl::log_globals
  HEADERS_OF ballast_rpc_headers)
configure_file(version.h.in ${CMAKE_BINARY_DIR}/generated/common/version.h)
target_include_directories(ballast_common PUBLIC ${CMAKE_BINARY_DIR}/generated)
