#include "client/yaml_text.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <sstream>

#include "common/status.h"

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

// yaml-cpp's own message for this is about a map or a token, on some later line.
absl::Status RefuseTabIndent(const std::string& text, const std::string& source) {
  const size_t first = text.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (first != std::string::npos && text[first] == '{') return absl::OkStatus();  // JSON.
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const size_t content = line.find_first_not_of(" \t\r");
    if (line.starts_with('\t') && content != std::string_view::npos && line[content] != '#') {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s:%d: indented with a tab. YAML needs spaces", source, number));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<YAML::Node> ParseYaml(const std::string& text, const std::string& source) {
  RETURN_IF_ERROR(RefuseTabIndent(text, source));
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
    return absl::InvalidArgumentError(
        absl::StrFormat("%s:%d: not valid YAML: %s", source, error.mark.line + 1, error.msg));
  }
}

}  // namespace ballast
