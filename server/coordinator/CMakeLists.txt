ballast_library(ballast_coordinator
  SOURCES coordinator.cc event_files.cc maintenance.cc watchers.cc
  DEPS ballast_sqlite ballast_workdir
  HEADERS_OF ballast_rpc_headers)
