ballast_library(ballast_runtime_objects
  SOURCES checkpointer.cc convert.cc coordinator_client.cc coordinator_stub.cc keep_policy.cc
          local_coordinator.cc replay_check.cc
          outbox.cc restore.cc save_deadline.cc save_timer.cc saver.cc host_copy.cc state_check.cc
          state_guard.cc store_check.cc unrecorded.cc weights_file.cc worker_runtime.cc ../interface/cancellation.cc
  DEPS ballast_spec ballast_import ballast_workdir
  HEADERS_OF ballast_rpc_headers)

# It exports the namespace ballast::runtime, and passes on none of its headers or libraries.
add_library(ballast_runtime SHARED)
ballast_configure(ballast_runtime SOURCES entry_points.cc HEADERS_OF ballast_rpc_headers)
target_link_libraries(ballast_runtime PRIVATE ballast_runtime_objects)
target_link_options(ballast_runtime PRIVATE
  LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
