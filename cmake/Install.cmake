# The programs, and the package that find_package(ballast) finds.
include(CMakePackageConfigHelpers)

set(programs ballast ballast-agent ballast-guard ballast-server ballast-store-check)
set(shared ballast_proto ballast_runtime)
set(static ballast_checkpoint ballast_client ballast_common ballast_spec ballast_workdir)
set_target_properties(ballast_client PROPERTIES EXPORT_NAME client)
if(BALLAST_WORKER)
  list(APPEND programs ballast-train)
  list(APPEND shared ballast_engine)
  list(APPEND static ballast_worker)
  set_target_properties(ballast_worker PROPERTIES EXPORT_NAME worker)
endif()

set_target_properties(${programs} ${shared} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS ${programs})
install(TARGETS ${shared} ${static} EXPORT ballast DESTINATION lib INCLUDES DESTINATION include/ballast)
install(EXPORT ballast NAMESPACE ballast:: FILE ballast-targets.cmake DESTINATION lib/cmake/ballast)
if(TARGET ballast_cuda)
  install(TARGETS ballast_cuda DESTINATION lib)
endif()

foreach(header client/client.h client/job_file.h common/rpc.h common/status.h
               worker/interface/errors.h worker/interface/settings.h worker/loop.h
               worker/run/main.h worker/task.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION include/ballast/${folder})
endforeach()
install(DIRECTORY ${CMAKE_BINARY_DIR}/proto/ballast/v1 DESTINATION include/ballast/ballast FILES_MATCHING PATTERN *.h)

write_basic_package_version_file(ballast-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ballast-config.cmake ${CMAKE_BINARY_DIR}/ballast-config-version.cmake
  DESTINATION lib/cmake/ballast)
