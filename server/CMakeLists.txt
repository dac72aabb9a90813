add_subdirectory(core)
add_subdirectory(sqlite)
add_subdirectory(rpc)
add_subdirectory(agent)

ballast_program(ballast-server SOURCES main.cc DEPS ballast_rpc CLI11::CLI11)
