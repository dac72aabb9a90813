ballast_library(ballast_agent
  SOURCES agent.cc guarded_process.cc inventory.cc job_folders.cc launch.cc log_tail.cc nvml.cc
          own_address.cc process_table.cc script_launch.cc
  DEPS ballast_workdir
  HEADERS_OF ballast_rpc_headers)

ballast_program(ballast-agent SOURCES main.cc DEPS ballast_agent CLI11::CLI11)
ballast_program(ballast-guard SOURCES guard_main.cc)
ballast_program(ballast-store-check SOURCES store_check_main.cc DEPS ballast_checkpoint)
add_dependencies(ballast-agent ballast-guard ballast-store-check)
