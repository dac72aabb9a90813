find_package(yaml-cpp CONFIG REQUIRED)

ballast_library(ballast_client
  SOURCES client.cc history.cc job_file.cc local_cluster.cc scalars.cc spec_reader.cc submission.cc
          yaml_text.cc
  DEPS ballast_spec ballast_checkpoint ballast_workdir yaml-cpp::yaml-cpp
  HEADERS_OF ballast_rpc_headers)

add_subdirectory(cli)
