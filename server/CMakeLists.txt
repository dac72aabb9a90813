add_subdirectory(core)
add_subdirectory(sqlite)
add_subdirectory(coordinator)
add_subdirectory(rpc)
add_subdirectory(web)
add_subdirectory(launch)

ballast_program(ballast-server SOURCES main.cc server.cc
  DEPS ballast_web gRPC::grpc++_reflection CLI11::CLI11
  HEADERS_OF ballast_rpc_headers)
