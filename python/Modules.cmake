find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

function(ballast_python_module target folder)
  add_library(${target} MODULE)
  ballast_configure(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE Python::Module)
  target_compile_options(${target} PRIVATE -fvisibility=hidden)
  # Its copy of the static libraries must not be mixed with the runtime's.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX .${Python_SOABI}.so LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_dependencies(programs ${target})
endfunction()

# Further arguments give it libtorch_python and the pybind11 that PyTorch was built with.
function(ballast_engine_module folder)
  set(binding ${BALLAST_ROOT}/python/binding)
  ballast_python_module(_engine ${folder}
    SOURCES ${binding}/engine.cc ${binding}/loop_iterator.cc ${binding}/python_attributes.cc
            ${binding}/python_calls.cc ${binding}/python_objects.cc ${binding}/python_worker.cc
    DEPS ballast_engine ${ARGN})
endfunction()
