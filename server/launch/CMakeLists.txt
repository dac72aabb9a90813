ballast_library(ballast_launch
  SOURCES election.cc launcher.cc port_forwarder.cc run_coordinator.cc run_directory.cc run_node.cc
          run_views.cc run_writer.cc secrets.cc slurm.cc stop_requests.cc
  DEPS ballast_agent ballast_checkpoint ballast_rpc
  HEADERS_OF ballast_rpc_headers)
