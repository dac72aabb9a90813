find_package(LibArchive REQUIRED)
find_package(OpenSSL REQUIRED)
find_library(GIT2_LIBRARY git2 REQUIRED)

ballast_library(ballast_workdir
  SOURCES archive.cc ignore_rules.cc transfer.cc
  DEPS ballast_common LibArchive::LibArchive OpenSSL::Crypto ${GIT2_LIBRARY}
  HEADERS_OF ballast_rpc_headers)
