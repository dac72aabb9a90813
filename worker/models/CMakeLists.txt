find_package(ZLIB REQUIRED)

# The stock models are a user of the worker library like any other: they see only task.h and main.h.
ballast_library(ballast_models
  SOURCES classifier.cc idx.cc small_models.cc
  DEPS torch ZLIB::ZLIB
  HEADERS_OF ballast_torch_headers)

ballast_program(ballast-train SOURCES main.cc DEPS ballast_models ballast_worker CLI11::CLI11)
