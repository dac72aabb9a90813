#include "client/yaml_text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <iconv.h>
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

// yaml-cpp reads UTF-16 too, but the checks below must see the same lines as it does.
absl::StatusOr<std::string> AsUtf8(std::string text, const std::string& source) {
  if (!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff")) return text;
  using namespace std::string_view_literals;
  iconv_t converter = iconv_open("UTF-8", text.starts_with("\xff\xfe\0\0"sv) ? "UTF-32" : "UTF-16");
  // A minimal system may have no converters. yaml-cpp then reads the text itself.
  if (reinterpret_cast<intptr_t>(converter) == -1) return text;
  std::string utf8(2 * text.size(), '\0');
  char* in = text.data();
  char* out = utf8.data();
  size_t in_left = text.size();
  size_t out_left = utf8.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0)
    return absl::InvalidArgumentError(source + " is damaged UTF-16; save it as UTF-8");
  utf8.resize(utf8.size() - out_left);
  return utf8;
}

// yaml-cpp's own message for each of these is about a map or a token, on some later line.
absl::Status RefuseWhatLooksFine(const std::string& text, const std::string& source) {
  const size_t first = text.find_first_not_of(" \t\n\xef\xbb\xbf");
  const bool json = first != std::string::npos && text[first] == '{';
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
    std::string_view problem;
    if (line.starts_with('\t') && !json && !content.empty() && content[0] != '#') {
      problem = "indented with a tab. YAML needs spaces";
    } else if (content.starts_with("\u00a0")) {
      problem = "indented with no-break spaces, as from a web page. YAML needs plain ones";
    } else if (content.substr(std::min(content.find_first_of(":#\"' "), content.size()))
                   .starts_with(":\u00a0")) {
      problem = "a no-break space follows the colon, as from a web page. YAML needs a plain one";
    } else if (line.starts_with("```")) {
      problem = "a Markdown fence is not part of the job. Delete this line";
    }
    if (!problem.empty()) {
      return absl::InvalidArgumentError(absl::StrFormat("%s:%d: %s", source, number, problem));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<YAML::Node> ParseYaml(const std::string& bytes, const std::string& source) {
  ASSIGN_OR_RETURN(std::string text, AsUtf8(bytes, source));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  RETURN_IF_ERROR(RefuseWhatLooksFine(text, source));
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
