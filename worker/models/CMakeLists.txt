find_package(ZLIB REQUIRED)
find_package(PNG REQUIRED)
find_package(libjpeg-turbo CONFIG REQUIRED)

# The stock models are a user of the worker library like any other: they see only task.h.
ballast_library(ballast_models
  SOURCES classifier.cc idx.cc image_file.cc image_folder.cc image_listing.cc resnet.cc
          small_models.cc
  DEPS torch ZLIB::ZLIB PNG::PNG libjpeg-turbo::turbojpeg
  HEADERS_OF ballast_torch_headers)

ballast_program(ballast-train SOURCES main.cc DEPS ballast_models ballast_engine CLI11::CLI11
  HEADERS_OF ballast_torch_headers)
