flavor: [cpu, cuda]
cxx_compiler: [gxx]
# CUDA 12.9 takes no GCC after 14.
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
