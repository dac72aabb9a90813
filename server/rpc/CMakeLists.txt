find_package(OpenSSL REQUIRED)

ballast_library(ballast_rpc
  SOURCES agent_service.cc api_server.cc authorizer.cc coordinator.cc event_files.cc job_queries.cc
          job_service.cc keyring.cc maintenance.cc paging.cc rendezvous.cc token_service.cc
          watchers.cc workdir_service.cc worker_service.cc
  DEPS ballast_sqlite ballast_workdir OpenSSL::Crypto
  HEADERS_OF ballast_rpc_headers)
