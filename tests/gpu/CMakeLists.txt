ballast_library(ballast_probe
  SOURCES ../support/probe_task.cc
  DEPS ballast_engine
  HEADERS_OF ballast_torch_headers)

add_executable(gpu-check)
ballast_configure(gpu-check SOURCES gpu_check.cc rank.cc DEPS ballast_probe
  HEADERS_OF ballast_torch_headers)

foreach(scenario same_bits same_bits_bfloat16 memory regroup)
  add_test(NAME gpu_${scenario} COMMAND gpu-check ${scenario} gpu)
  set_tests_properties(gpu_${scenario} PROPERTIES
    LABELS gpu SKIP_RETURN_CODE 77 RESOURCE_LOCK gpus TIMEOUT 600)
endforeach()

# The same scenarios over Gloo, so that they are known to work when they first meet a GPU.
foreach(scenario same_bits regroup)
  add_test(NAME rehearsal_${scenario} COMMAND gpu-check ${scenario} cpu)
  set_tests_properties(rehearsal_${scenario} PROPERTIES LABELS e2e TIMEOUT 600)
endforeach()
