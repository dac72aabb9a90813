set(messages v1/spec v1/job v1/checkpoint v1/node v1/doctor v1/history v1/comparison
  record/v1/record record/v1/run tensorboard/v1/event)
set(services v1/job_service v1/agent_service v1/worker_service v1/workdir_service v1/token_service)

foreach(name IN LISTS messages services)
  list(APPEND inputs ${CMAKE_CURRENT_SOURCE_DIR}/ballast/${name}.proto)
  list(APPEND generated ballast/${name}.pb.cc ballast/${name}.pb.h)
endforeach()
foreach(name IN LISTS services)
  list(APPEND generated ballast/${name}.grpc.pb.cc ballast/${name}.grpc.pb.h)
endforeach()

add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${inputs}
  DEPENDS ${inputs})

# With its comments, which the JSON Schema of job files quotes.
add_custom_command(
  OUTPUT spec.descriptors
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --include_source_info
          --descriptor_set_out=spec.descriptors ballast/v1/spec.proto
  DEPENDS ballast/v1/spec.proto)

# Shared, because a process may register these messages only once, and Python loads the client
# beside the runtime.
add_library(ballast_proto SHARED ${generated} spec.descriptors)
target_include_directories(ballast_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(ballast_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
# Most of the time goes into the same headers and templates. Only the stubs can share a source file.
target_precompile_headers(ballast_proto PRIVATE
  <google/protobuf/generated_message_tctable_impl.h> <google/protobuf/map_field.h>
  <google/protobuf/reflection_ops.h> <google/protobuf/wire_format.h>)
list(TRANSFORM services REPLACE "(.+)" "${CMAKE_CURRENT_BINARY_DIR}/ballast/\\1.grpc.pb.cc" OUTPUT_VARIABLE stubs)
set_source_files_properties(${stubs} PROPERTIES UNITY_GROUP stubs)
set_target_properties(ballast_proto PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

ballast_headers(ballast_rpc_headers DEPS protobuf::libprotobuf gRPC::grpc++ HEADERS
  <algorithm> <filesystem> <map> <set> <thread> <variant>
  <absl/log/log.h> <absl/status/statusor.h> <absl/strings/str_format.h> <absl/strings/str_join.h>
  <google/protobuf/map_field.h> <google/protobuf/timestamp.pb.h>
  <grpcpp/grpcpp.h> <grpcpp/impl/proto_utils.h> <grpcpp/support/method_handler.h>)
