#include "client/yaml_text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <sstream>

namespace ballast {
namespace {

// At a stray comma, yaml-cpp reads an empty document again and again, for ever.
class ProgressCheck final : public YAML::EventHandler {
 public:
  static void Run(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    for (ProgressCheck check; parser.HandleNextDocument(check);) {
    }
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  void OnDocumentStart(Mark mark) override {
    if (std::exchange(last_start_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "this cannot begin a value");
    }
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
  void OnSequenceStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

  int last_start_ = -1;
};

// Only in UTF-8, which has no NUL, does a byte stand for the ASCII character of that number.
bool IsByteText(std::string_view text) { return !absl::StrContains(text, '\0'); }

// yaml-cpp does not take a lone carriage return for the end of a line.
std::string WithLineFeeds(const std::string& text) {
  return IsByteText(text) ? absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}) : text;
}

// The code unit of the escape \uXXXX that the text begins with, or 0.
uint32_t EscapedUnit(std::string_view text) {
  uint32_t unit = 0;
  return text.starts_with("\\u") && absl::SimpleHexAtoi(text.substr(2, 4), &unit) ? unit : 0;
}

// JSON escapes a character past U+FFFF as two surrogates, which yaml-cpp refuses. In JSON alone is
// every backslash an escape.
std::string JoinSurrogates(std::string text) {
  if (!IsByteText(text) || !nlohmann::json::accept(text)) return text;
  std::string joined;
  for (std::string_view rest = text; !rest.empty();) {
    size_t taken = rest[0] == '\\' ? 2 : 1;
    if (const uint32_t high = EscapedUnit(rest); high >= 0xd800 && high < 0xdc00) {
      const uint32_t low = EscapedUnit(rest.substr(6));
      absl::StrAppendFormat(&joined, "\\U%08x", 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00));
      taken = 12;
    } else {
      joined += rest.substr(0, taken);
    }
    rest.remove_prefix(taken);
  }
  return joined;
}

bool OpensBlockScalar(std::string_view content) {
  content = absl::StripTrailingAsciiWhitespace(content.substr(0, content.find(" #")));
  const std::string_view last = content.substr(content.rfind(' ') + 1);
  return (last.starts_with('|') || last.starts_with('>')) &&
         last.find_first_not_of("+-123456789", 1) == std::string_view::npos;
}

std::string_view InvisibleMistakeIn(std::string_view line, bool json) {
  const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
  if (line.starts_with('\t') && !json && !content.empty() && content[0] != '#') {
    return "indented with a tab. YAML needs spaces";
  }
  if (content.starts_with("\u00a0")) {
    return "indented with no-break spaces, as from a web page. YAML needs plain ones";
  }
  if (content.substr(std::min(content.find_first_of(":#\"' "), content.size()))
          .starts_with(":\u00a0")) {
    return "a no-break space follows the colon, as from a web page. YAML needs a plain one";
  }
  return line.starts_with("```") ? "a Markdown fence is not part of the job. Delete this line" : "";
}

absl::StatusOr<YAML::Node> ParseDocument(const std::string& text, const std::string& source) {
  try {
    ProgressCheck::Run(text);
    std::vector<YAML::Node> documents;
    for (const YAML::Node& each : YAML::LoadAll(text)) {
      if (!each.IsNull()) documents.push_back(each);
    }
    if (documents.size() > 1) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s:%d: a second document begins here. A file holds one job", source,
                          documents[1].Mark().line + 1));
    }
    return documents.empty() ? YAML::Node() : documents[0];
  } catch (const YAML::DeepRecursion& error) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s:%d: is nested past the limit of %d levels", source, error.mark.line + 1,
                        error.depth()));
  } catch (const YAML::Exception& error) {
    const std::string_view hint =
        error.msg.starts_with(YAML::ErrorMsg::INVALID_UNICODE)
            ? ". A surrogate is read only as one of a pair, in JSON saved as UTF-8"
            : "";
    return absl::InvalidArgumentError(absl::StrFormat("%s:%d: not valid YAML: %s%s", source,
                                                      error.mark.line + 1, error.msg, hint));
  }
}

}  // namespace

absl::StatusOr<YAML::Node> ParseYaml(const std::string& bytes, const std::string& source) {
  absl::StatusOr<YAML::Node> node = ParseDocument(JoinSurrogates(WithLineFeeds(bytes)), source);
  if (!node.ok()) return ExplainFailedRead(node.status(), bytes, source);
  return node;
}

absl::Status ExplainFailedRead(absl::Status status, const std::string& bytes,
                               const std::string& source) {
  if (status.ok() || !IsByteText(bytes)) return status;
  const std::string text = WithLineFeeds(bytes);
  const size_t first = text.find_first_not_of(" \t\n\xef\xbb\xbf");
  const bool json = first != std::string::npos && text[first] == '{';
  int number = 0;
  // Lines that are indented further than this are a block scalar's, and may hold anything.
  size_t block = std::string::npos;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const size_t indent = line.find_first_not_of(' ');
    if (indent == std::string::npos || indent > block) continue;
    if (const std::string_view mistake = InvisibleMistakeIn(line, json); !mistake.empty()) {
      return absl::InvalidArgumentError(absl::StrFormat("%s:%d: %s", source, number, mistake));
    }
    block = OpensBlockScalar(line) ? indent : std::string::npos;
  }
  return status;
}

}  // namespace ballast
