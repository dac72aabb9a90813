# Adds to TARGET the function `std::map<std::string_view, std::string_view> ballast::FUNCTION()`, which
# gives the bytes of each further argument, a file, under its name.
function(ballast_embed target function)
  set(assembly "")
  set(declarations "")
  set(entries "")
  foreach(file IN LISTS ARGN)
    cmake_path(GET file FILENAME name)
    string(MAKE_C_IDENTIFIER "${function}_${name}" symbol)
    string(APPEND assembly "${symbol}: .incbin \"${file}\"\n${symbol}_end:\n")
    string(APPEND declarations "extern const char ${symbol}[], ${symbol}_end[];\n")
    string(APPEND entries "{\"${name}\", {${symbol}, ${symbol}_end}},\n")
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${function}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT [[
#include <map>
#include <string_view>
asm(R"(.pushsection .rodata
@assembly@.popsection)");
#pragma GCC visibility push(hidden)
@declarations@#pragma GCC visibility pop
namespace ballast {
std::map<std::string_view, std::string_view> @function@() { return {@entries@}; }
}
]] @ONLY)
  # A target of its own, which no compiler cache serves: a cache would not see the files change.
  add_library(${target}_files OBJECT ${source})
  set_target_properties(${target}_files PROPERTIES CXX_COMPILER_LAUNCHER "" EXPORT_COMPILE_COMMANDS OFF)
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS "${ARGN}")
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_files>)
endfunction()
