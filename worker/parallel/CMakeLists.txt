ballast_library(ballast_parallel
  SOURCES batch_norm.cc batch_norm_passes.cc channel_rows.cc layout.cc parking.cc
          reducer.cc replicas.cc rounds.cc single_rows.cc statistics.cc turns.cc
  DEPS ballast_data
  HEADERS_OF ballast_torch_headers)
set_source_files_properties(channel_rows.cc PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-ffp-contract=off")
