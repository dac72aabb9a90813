#pragma once

#include <map>
#include <string_view>

namespace ballast {

// By name, what is in static/, and the charting library. The build puts them into the program.
std::map<std::string_view, std::string_view> WebFiles();

}  // namespace ballast
