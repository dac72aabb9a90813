#pragma once

#include <string>
#include <vector>

#include "ballast/v1/comparison.pb.h"

namespace ballast::cli {

// The character that stands for the job with this index.
char MarkOf(int index);

// The curves as lines of text, with their axes. Empty if none has a point.
std::vector<std::string> DrawChart(
    const google::protobuf::RepeatedPtrField<v1::Comparison::Curve>& curves);

}  // namespace ballast::cli
