find_package(OpenSSL REQUIRED)

ballast_library(ballast_rpc
  SOURCES agent_service.cc api_server.cc authorizer.cc comparison.cc job_queries.cc job_service.cc
          keyring.cc paging.cc rendezvous.cc token_service.cc workdir_service.cc worker_service.cc
  DEPS ballast_coordinator OpenSSL::Crypto
  HEADERS_OF ballast_rpc_headers)
