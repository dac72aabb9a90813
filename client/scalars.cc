#include "client/scalars.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <cmath>
#include <optional>

#include "common/get_env.h"
#include "common/status.h"

namespace ballast {
namespace {

absl::Status Expected(std::string_view what, std::string_view text) {
  return absl::InvalidArgumentError(
      absl::StrFormat("must be %s, not \"%s\"", what, text.substr(0, 60)));
}

std::string WithoutUnderscores(std::string_view text) {
  return absl::StrReplaceAll(text, {{"_", ""}});
}

}  // namespace

absl::StatusOr<double> ParseNumber(std::string_view text) {
  if (absl::StrContains(text, ',')) {
    return Expected("a number with a decimal point and no commas", text);
  }
  double number = 0;
  if (!absl::SimpleAtod(WithoutUnderscores(text), &number) || !std::isfinite(number)) {
    return Expected("a number", text);
  }
  return number;
}

absl::StatusOr<int64_t> ParseInteger(std::string_view text) {
  int64_t integer = 0;
  if (absl::SimpleAtoi(WithoutUnderscores(text), &integer)) return integer;
  ASSIGN_OR_RETURN(const double number, ParseNumber(text));
  // In much of the world 10.000 is ten thousand.
  if (text.size() > 4 && text.ends_with(".000"))
    return Expected("a whole number with no point", text);
  if (number != std::floor(number) || std::abs(number) > 0x1p53) {
    return Expected("a whole number", text);
  }
  return static_cast<int64_t>(number);
}

absl::StatusOr<bool> ParseBoolean(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return Expected("true or false", text);
}

absl::StatusOr<std::vector<std::string>> SplitCommand(std::string_view text) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (quote != '\'' && text.substr(i).starts_with("\\\n")) {
      ++i;
      continue;
    }
    if (quote == 0 && absl::ascii_isspace(letter)) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (letter == quote) {
      quote = 0;
    } else if (quote == 0 && (letter == '\'' || letter == '"')) {
      quote = letter;
    } else if (letter == '\\' && i + 1 < text.size() &&
               (quote == 0 || (quote == '"' && absl::StrContains("\"\\$`", text[i + 1])))) {
      words.back() += text[++i];
    } else if (quote != '\'' && absl::StrContains(quote == 0 ? "|&;<>$`" : "$`", letter)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "has %c, which needs a shell, and none is run. Write [sh, -c, \"...\"]", letter));
    } else {
      words.back() += letter;
    }
  }
  if (quote != 0) return absl::InvalidArgumentError("has a quote that is not closed");
  return words;
}

std::string ExpandHome(std::string word) {
  const size_t equals = word.starts_with('-') ? word.find('=') : std::string::npos;
  const size_t start = equals == std::string::npos ? 0 : equals + 1;
  const std::string_view value = std::string_view(word).substr(start);
  if (value == "~" || value.starts_with("~/")) word.replace(start, 1, GetEnv("HOME", "~"));
  return word;
}

}  // namespace ballast
