#include "client/cli/command_line.h"

#include <absl/strings/str_replace.h>

#include <CLI/CLI.hpp>
#include <deque>
#include <iostream>

#include "client/io/text.h"

namespace tensorops::cli {
namespace {

constexpr int kUsageExitStatus = 2;

std::string ExamplesText(Help help) {
  return "Examples:\n  " + absl::StrReplaceAll(help.examples, {{"\n", "\n  "}});
}

// The words of the innermost command that the parser reached.
std::string CommandPath(const CLI::App& app) {
  const std::vector<CLI::App*> children = app.get_subcommands();
  return app.get_name() + (children.empty() ? "" : " " + CommandPath(*children.front()));
}

// CLI11 gives a value in brackets meanings of its own: it would read [[11]] as [1]. So such a value
// goes through it with a NUL at its end, which no argument can have.
std::string Protected(std::string argument) {
  if (argument.ends_with(']')) argument += '\0';
  return argument;
}

std::string Unprotected(std::string value) {
  if (value.ends_with('\0')) value.pop_back();
  return value;
}

}  // namespace

struct Command::Shared {
  CLI::App app;
  std::deque<Parameter> parameters;
  Action chosen;
};

const Parameter& Command::Declare(const std::string& usage, const std::string& help, bool required,
                                  const std::string& variable) const {
  const size_t space = usage.find(' ');
  const std::string names = usage.substr(0, space);
  Parameter& parameter =
      shared_->parameters.emplace_back(Parameter{.name = names.substr(names.find(',') + 1)});
  const auto store = [&parameter](const CLI::results_t& texts) {
    parameter.given = true;
    parameter.text = Unprotected(texts.front());
    return true;
  };
  app_->add_option(names, store, help)
      ->type_name(space == usage.npos ? "" : usage.substr(space + 1))
      ->required(required)
      ->envname(variable)
      ->group(heading_);
  return parameter;
}

const Parameter& Command::Argument(const std::string& name, const std::string& help) const {
  return Declare(name, help, /*required=*/true, "");
}

const Parameter& Command::OptionalArgument(const std::string& name, const std::string& help) const {
  return Declare(name, help, /*required=*/false, "");
}

const Parameter& Command::Option(const std::string& usage, const std::string& help,
                                 const std::string& variable) const {
  return Declare(usage, help, /*required=*/false, variable);
}

const Parameter& Command::RepeatedOption(const std::string& usage, const std::string& help) const {
  const size_t space = usage.find(' ');
  Parameter& parameter =
      shared_->parameters.emplace_back(Parameter{.name = usage.substr(0, space)});
  const auto store = [&parameter](const CLI::results_t& texts) {
    parameter.given = true;
    for (const std::string& text : texts) parameter.texts.push_back(Unprotected(text));
    return true;
  };
  app_->add_option(parameter.name, store, help)
      ->type_name(usage.substr(space + 1))
      ->take_all()
      ->group(heading_);
  return parameter;
}

const Parameter& Command::RequiredOption(const std::string& usage, const std::string& help) const {
  return Declare(usage, help, /*required=*/true, "");
}

const Parameter& Command::Arguments(const std::string& name, const std::string& help) const {
  const Parameter& parameter = OptionalArguments(name, help);
  app_->get_option(name)->required();
  return parameter;
}

const Parameter& Command::OptionalArguments(const std::string& name,
                                            const std::string& help) const {
  Parameter& parameter = shared_->parameters.emplace_back(Parameter{.name = name, .given = true});
  const auto store = [&parameter](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) parameter.texts.push_back(Unprotected(text));
  };
  app_->add_option_function<std::vector<std::string>>(name, store, help)->type_name("");
  return parameter;
}

const Parameter& Command::Flag(const std::string& name, const std::string& help,
                               const std::string& variable) const {
  Parameter& parameter = shared_->parameters.emplace_back(Parameter{.name = name});
  app_->add_flag(name, parameter.given, help)->envname(variable)->group(heading_);
  return parameter;
}

Command Command::Section(std::string heading) const {
  Command section = *this;
  section.heading_ = std::move(heading);
  return section;
}

Command Command::AddChild(const std::string& name, Help help) const {
  CLI::App* const child = app_->add_subcommand(name, help.summary);
  child->footer(ExamplesText(help) +
                "\n\nFor the connection options and the ways to give a tensor: tensorops --help");
  return {*shared_, *child};
}

void Command::OnChosen(Action action) const {
  app_->callback([shared = shared_, action = std::move(action)] { shared->chosen = action; });
}

CommandLine::CommandLine(const std::string& version, Help help)
    : shared_(std::make_unique<Command::Shared>()) {
  CLI::App& app = shared_->app;
  app.name("tensorops")->description(help.summary)->footer(ExamplesText(help));
  app.set_version_flag("--version", "tensorops " + version);
  // Commands inherit these. The limit of one lets a map be called "list" or "health".
  app.fallthrough()->require_subcommand(0, 1);
  app.get_formatter()->column_width(32);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.group("Commands");
}

CommandLine::~CommandLine() = default;

Command CommandLine::root() const { return {*shared_, shared_->app}; }

CommandLine::Outcome CommandLine::Parse(int argc, const char* const* argv) {
  CLI::App& app = shared_->app;
  std::vector<std::string> reversed;
  for (int i = argc - 1; i > 0; --i) reversed.push_back(Protected(argv[i]));
  try {
    app.parse(std::move(reversed));
  } catch (const CLI::Success& request) {
    return {nullptr, app.exit(request)};
  } catch (const CLI::ParseError& error) {
    return {nullptr, kUsageExitStatus,
            Printable(error.what()) + "\nFor help: " + CommandPath(app) + " --help"};
  }
  if (shared_->chosen) return {shared_->chosen};
  std::cerr << app.help();
  return {nullptr, kUsageExitStatus};
}

}  // namespace tensorops::cli
