find_package(OpenSSL REQUIRED)

ballast_library(ballast_rpc
  SOURCES agent_service.cc coordinator.cc job_service.cc paging.cc rendezvous.cc server.cc
          token_check.cc watchers.cc workdir_service.cc worker_service.cc
  DEPS ballast_sqlite ballast_workdir gRPC::grpc++_reflection OpenSSL::Crypto
  HEADERS_OF ballast_rpc_headers)
