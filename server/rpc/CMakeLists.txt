find_package(OpenSSL REQUIRED)

ballast_library(ballast_rpc
  SOURCES agent_service.cc coordinator.cc job_service.cc paging.cc rendezvous.cc server.cc
          token_check.cc watchers.cc worker_service.cc
  DEPS ballast_sqlite gRPC::grpc++_reflection OpenSSL::Crypto
  HEADERS_OF ballast_rpc_headers)
