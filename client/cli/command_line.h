#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tensorops/client.h"

namespace CLI {
class App;
}

// A thin layer over CLI11, whose header is too slow to compile more than once. It lets each command
// be one struct that declares its parameters and has a Run:
//
//   struct Size {
//     Command command;
//     const Parameter& name = command.Argument("NAME", "The map");
//     absl::Status Run(const Client& client) const;
//   };
namespace tensorops::cli {

// An argument, option or flag. It is filled in when the command line is parsed.
struct Parameter {
  // The name in messages: "--seed" or "INPUT".
  std::string name;
  bool given = false;
  std::string text = {};
  // The values of a parameter that takes several.
  std::vector<std::string> texts = {};
};

struct Help {
  const char* summary;
  // Whole command lines, one a line.
  const char* examples;
};

using Action = std::function<absl::Status(const Client&)>;

// A handle on one command. It and its parameters last as long as the CommandLine.
class Command {
 public:
  const Parameter& Argument(const std::string& name, const std::string& help) const;
  const Parameter& OptionalArgument(const std::string& name, const std::string& help) const;
  const Parameter& Arguments(const std::string& name, const std::string& help) const;
  const Parameter& OptionalArguments(const std::string& name, const std::string& help) const;
  // `usage` is such as "--seed A,B" or "-o,--output FILE".
  const Parameter& Option(const std::string& usage, const std::string& help,
                          const std::string& variable = "") const;
  // Its values are in `texts`.
  const Parameter& RepeatedOption(const std::string& usage, const std::string& help) const;
  const Parameter& RequiredOption(const std::string& usage, const std::string& help) const;
  const Parameter& Flag(const std::string& name, const std::string& help,
                        const std::string& variable = "") const;

  // Lists the parameters that are declared through the result under their own heading.
  Command Section(std::string heading) const;
  // A command with nothing to run, to hold others.
  Command AddChild(const std::string& name, Help help) const;

  // `extras` fill the members that follow `command`.
  template <typename Definition, typename... Extras>
  void Add(const std::string& name, Help help, const Extras&... extras) const {
    const Command command = AddChild(name, help);
    command.OnChosen([definition = Definition{command, extras...}](const Client& client) {
      return definition.Run(client);
    });
  }

 private:
  friend class CommandLine;
  struct Shared;

  Command(Shared& shared, CLI::App& app) : shared_(&shared), app_(&app) {}

  void OnChosen(Action action) const;
  const Parameter& Declare(const std::string& usage, const std::string& help, bool required,
                           const std::string& variable) const;

  Shared* shared_;
  CLI::App* app_;
  std::string heading_ = "Options";
};

class CommandLine {
 public:
  // Either what to do, or the status to exit with, because of a mistake or of printed help.
  struct Outcome {
    Action action;
    int exit_status = 0;
    std::string mistake = {};
  };

  CommandLine(const std::string& version, Help help);
  ~CommandLine();

  Command root() const;
  Outcome Parse(int argc, const char* const* argv);

 private:
  std::unique_ptr<Command::Shared> shared_;
};

}  // namespace tensorops::cli
