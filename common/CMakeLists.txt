find_package(OpenSSL REQUIRED)

ballast_library(ballast_common
  SOURCES address.cc daemon.cc files.cc log_lines.cc points.cc proto.cc rpc.cc spawn.cc
          tensorboard.cc text.cc
  DEPS ballast_proto absl::log absl::log_initialize absl::statusor absl::strings absl::synchronization
       absl::random_random absl::cleanup absl::check absl::log_globals absl::crc32c OpenSSL::Crypto
  HEADERS_OF ballast_rpc_headers)
configure_file(version.h.in ${CMAKE_BINARY_DIR}/generated/common/version.h)
target_include_directories(ballast_common PUBLIC $<BUILD_INTERFACE:${CMAKE_BINARY_DIR}/generated>)
target_compile_features(ballast_common INTERFACE cxx_std_20)

if(BALLAST_SANITIZE STREQUAL thread)
  add_library(ballast_tsan OBJECT ${BALLAST_ROOT}/tests/support/tsan_mutex.cc)
  target_link_libraries(ballast_common INTERFACE $<TARGET_OBJECTS:ballast_tsan>)
  add_dependencies(ballast_common ballast_tsan)
endif()
