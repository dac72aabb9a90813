find_package(nlohmann_json CONFIG REQUIRED)
find_package(AWSSDK REQUIRED COMPONENTS s3)
find_library(ZIP_LIBRARY zip REQUIRED)

ballast_library(ballast_checkpoint
  SOURCES catalog.cc checksum.cc checksum_avx2.cc compare.cc export.cc export_torch.cc
          extra_state.cc json.cc manifest.cc modules.cc pickle_writer.cc plan.cc pretrained.cc
          reader.cc reuse.cc safetensors.cc store_probe.cc torch_state.cc writer.cc
          store/folder_store.cc store/s3_store.cc store/store.cc
  DEPS ballast_common nlohmann_json::nlohmann_json aws-cpp-sdk-s3 aws-cpp-sdk-core ${ZIP_LIBRARY}
  HEADERS_OF ballast_rpc_headers)
set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(import)
