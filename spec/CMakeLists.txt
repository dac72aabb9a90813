ballast_library(ballast_spec
  SOURCES changes.cc defaults.cc retention.cc validate.cc
  DEPS ballast_common
  HEADERS_OF ballast_rpc_headers)
