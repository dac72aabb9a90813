ballast_library(ballast_import
  SOURCES adapter.cc counter.cc dcp_chunks.cc dcp_folder.cc dcp_metadata.cc dcp_tree.cc find.cc
          import.cc layouts.cc match.cc optimizer_state.cc pickle.cc
          plain_value.cc safetensors_file.cc torch_file.cc torch_tensor.cc walker.cc
  DEPS ballast_checkpoint
  HEADERS_OF ballast_rpc_headers)
if(BALLAST_SANITIZE MATCHES undefined)
  # With these, GCC cannot compile Abseil's hash maps. A null pointer still ends in a crash.
  set_source_files_properties(pickle.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()
