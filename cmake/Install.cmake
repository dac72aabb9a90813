# The programs, and the package that find_package(ballast) finds.
include(CMakePackageConfigHelpers)

set(libraries cancellation checkpoint client common data device gpu import membership parallel proto spec train
  workdir worker)
list(TRANSFORM libraries PREPEND ballast_)
set_target_properties(ballast_client PROPERTIES EXPORT_NAME client)
set_target_properties(ballast_worker PROPERTIES EXPORT_NAME worker)
install(TARGETS ${libraries} EXPORT ballast DESTINATION lib INCLUDES DESTINATION include/ballast)
install(EXPORT ballast NAMESPACE ballast:: FILE ballast-targets.cmake DESTINATION lib/cmake/ballast)

set(programs ballast ballast-agent ballast-guard ballast-server ballast-train)
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS ${programs})

foreach(header client/client.h client/job_file.h common/rpc.h common/status.h worker/run/main.h worker/task.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION include/ballast/${folder})
endforeach()
install(DIRECTORY ${CMAKE_BINARY_DIR}/proto/ballast/v1 DESTINATION include/ballast/ballast FILES_MATCHING PATTERN *.h)

write_basic_package_version_file(ballast-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ballast-config.cmake ${CMAKE_BINARY_DIR}/ballast-config-version.cmake
  DESTINATION lib/cmake/ballast)
