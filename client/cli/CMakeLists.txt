ballast_library(ballast_cli
  SOURCES checkpoint_commands.cc cluster_commands.cc follow.cc job_commands.cc output.cc
          report_commands.cc
  DEPS ballast_client ballast_import
  HEADERS_OF ballast_rpc_headers)

ballast_program(ballast SOURCES main.cc DEPS ballast_cli CLI11::CLI11)
