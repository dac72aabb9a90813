ballast_library(ballast_cli
  SOURCES chart.cc checkpoint_commands.cc cluster_commands.cc compare_command.cc display.cc doctor.cc
          follow.cc grid.cc history_commands.cc job_commands.cc job_reader.cc job_requests.cc
          launch_command.cc list_command.cc metrics_command.cc output.cc python_commands.cc
          replay_command.cc replay_report.cc report_commands.cc setup_commands.cc status_line.cc
          token_commands.cc traceback_filter.cc
  DEPS ballast_client ballast_import ballast_launch
  HEADERS_OF ballast_rpc_headers)

file(GLOB texts CONFIGURE_DEPENDS texts/*)
ballast_embed(ballast_cli CliFiles ${texts} ${CMAKE_BINARY_DIR}/proto/spec.descriptors)
add_dependencies(ballast_cli_files ballast_proto)

ballast_program(ballast SOURCES grammar.cc main.cc DEPS ballast_cli CLI11::CLI11)
add_dependencies(ballast ballast-guard ballast-store-check)
