# What a C++ program links, as ballast::worker.
ballast_library(ballast_worker SOURCES main.cc DEPS ballast_engine ballast_common
  HEADERS_OF ballast_torch_headers)
