ballast_library(ballast_data
  SOURCES loader.cc sample_stream.cc
  DEPS ballast_device
  HEADERS_OF ballast_torch_headers)
