ballast_library(ballast_parallel
  SOURCES batch_norm.cc layout.cc parking.cc reducer.cc replicas.cc rounds.cc single_rows.cc statistics.cc turns.cc
  DEPS ballast_data
  HEADERS_OF ballast_torch_headers)
