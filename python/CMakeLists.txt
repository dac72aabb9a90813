# The package is put together in the build folder: links to its sources, the gRPC stubs and two modules.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_library(TORCH_PYTHON_LIBRARY torch_python REQUIRED HINTS ${Python_SITEARCH}/torch/lib)

set(package ${CMAKE_CURRENT_BINARY_DIR}/ballast)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ballast/*.py ballast/*.pyi ballast/py.typed)
file(MAKE_DIRECTORY ${package}/v1)
file(TOUCH ${package}/v1/__init__.py)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()

file(GLOB protos CONFIGURE_DEPENDS ${BALLAST_ROOT}/proto/ballast/v1/*.proto)
add_custom_command(
  OUTPUT ${package}/v1/job_service_pb2.py
  COMMAND protobuf::protoc -I ${BALLAST_ROOT}/proto --python_out=. --pyi_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_python_plugin> ${protos}
  DEPENDS ${protos})
add_custom_target(python_stubs ALL DEPENDS ${package}/v1/job_service_pb2.py)

function(ballast_python_module target)
  add_library(${target} MODULE)
  ballast_configure(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE pybind11::module)
  target_compile_options(${target} PRIVATE -fvisibility=hidden)
  # Each module has its own copy of the static libraries, which must not be mixed with the other's.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX .${Python_SOABI}.so LIBRARY_OUTPUT_DIRECTORY ${package})
  add_dependencies(${target} python_stubs)
  add_dependencies(programs ${target})
endfunction()

ballast_python_module(_native SOURCES binding/native.cc DEPS ballast_client)
ballast_python_module(_engine
  SOURCES binding/engine.cc binding/python_program.cc
  DEPS ballast_worker ${TORCH_PYTHON_LIBRARY})

if(SKBUILD)
  set(site_packages ${SKBUILD_PLATLIB_DIR})
else()
  set(site_packages lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
endif()
install(FILES ${sources} DESTINATION ${site_packages}/ballast)
install(DIRECTORY ${package}/v1 DESTINATION ${site_packages}/ballast PATTERN __pycache__ EXCLUDE)
install(TARGETS _native _engine DESTINATION ${site_packages}/ballast)
set_target_properties(_native _engine PROPERTIES INSTALL_RPATH "$ORIGIN/../../..")
