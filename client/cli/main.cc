// ballast: the command line.

#include <absl/log/globals.h>
#include <absl/log/initialize.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <span>

#include "client/cli/grammar.h"
#include "common/proto.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

// Runs the command that the words name, explains a mistake in them, or completes them.
class CommandLine {
 public:
  int Main(std::vector<std::string> words) {
    if (!words.empty() && words[0] == "__complete")
      return Complete({words.begin() + 1, words.end()});
    // CLI11 would hand what follows -- to the positional FILE.
    const auto dashes = std::ranges::find(words, "--");
    if (dashes != words.end() &&
        Contains(std::array{"run", "submit", "launch", "check", "replay", "resume", "fork"},
                 words[0])) {
      grammar_.arguments.command.assign(dashes + 1, words.end());
      words.erase(dashes, words.end());
    }
    try {
      grammar_.app.parse(std::vector(words.rbegin(), words.rend()));
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return grammar_.app.exit(error);
      if (words.empty()) std::cerr << grammar_.app.help();
      return Fail(AsUsageError(absl::InvalidArgumentError(Explain(error, words))));
    }
    absl::Status status = grammar_.chosen(grammar_.arguments);
    if (!std::cout.flush()) status.Update(absl::DataLossError("cannot write to standard output"));
    return status.ok() ? 0 : Fail(status);
  }

 private:
  static int Fail(const absl::Status& status) {
    std::cerr << "ballast: " << Printable(status.message()) << '\n';
    return ExitStatusOf(status);
  }

  static std::vector<std::string> CommandsOf(const CLI::App& app) {
    std::vector<std::string> names;
    for (const CLI::App* each : app.get_subcommands({})) names.push_back(each->get_name());
    return names;
  }

  static std::vector<std::string> FlagsOf(const CLI::App& app) {
    std::vector<std::string> flags;
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
    }
    return flags;
  }

  // The command that the first words name, and how many words that takes.
  std::pair<const CLI::App*, size_t> Descend(const std::vector<std::string>& words) const {
    const CLI::App* level = &grammar_.app;
    size_t depth = 0;
    for (; depth < words.size() && Contains(CommandsOf(*level), words[depth]); ++depth) {
      level = level->get_subcommand(words[depth]);
    }
    return {level, depth};
  }

  std::string Explain(const CLI::ParseError& error, const std::vector<std::string>& words) const {
    const auto [level, depth] = Descend(words);
    std::string help = "See `ballast";
    for (const std::string& word : std::span(words).first(depth)) help += " " + word;
    help += " --help`";
    for (const std::string& word : std::span(words).subspan(depth)) {
      const bool flag = word.starts_with("--");
      const std::string name = word.substr(0, word.find('='));
      const std::vector<std::string> known = flag ? FlagsOf(*level) : CommandsOf(*level);
      if (known.empty() || Contains(known, name) || (!flag && word.starts_with('-'))) continue;
      const std::string near = Nearest(name, known);
      return (flag ? "unknown option \"" : "unknown command \"") + name + "\". " +
             (near.empty() ? help : "Did you mean " + near + "?");
    }
    return std::string(error.what()) + ". " + help;
  }

  // For the shells' completion: prints what the last word may become.
  int Complete(std::vector<std::string> words) const {
    if (words.empty()) words.emplace_back();
    const std::string start = words.back();
    words.pop_back();
    const auto [level, depth] = Descend(words);
    std::vector<std::string> choices =
        start.starts_with('-') ? FlagsOf(*level) : CommandsOf(*level);
    for (const std::string positional : {"JOB", "NODE"}) {
      if (choices.empty() && depth == words.size() &&
          level->get_option_no_throw(positional) != nullptr) {
        choices = NamesToComplete(/*nodes=*/positional == "NODE");
      }
    }
    for (const std::string& choice : choices) {
      if (choice.starts_with(start)) std::cout << Printable(choice) << '\n';
    }
    return 0;
  }

  Grammar grammar_;
};

}  // namespace
}  // namespace ballast::cli

int main(int argc, char** argv) {
  // The CLI reports errors itself, once. gRPC would log them too.
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  return ballast::cli::CommandLine().Main({argv + 1, argv + argc});
}
