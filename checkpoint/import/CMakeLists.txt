ballast_library(ballast_import
  SOURCES find.cc import.cc layouts.cc match.cc optimizer_state.cc pickle.cc plain_value.cc
          safetensors_file.cc torch_file.cc torch_tensor.cc walker.cc
  DEPS ballast_checkpoint
  HEADERS_OF ballast_rpc_headers)
