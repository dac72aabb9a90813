find_package(nlohmann_json CONFIG REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

ballast_library(ballast_checkpoint
  SOURCES catalog.cc checksum.cc compare.cc export.cc manifest.cc plan.cc reader.cc safetensors.cc
          writer.cc store/folder_store.cc
  DEPS ballast_common nlohmann_json::nlohmann_json ${XXHASH_LIBRARY}
  HEADERS_OF ballast_rpc_headers)
