#pragma once

#include <absl/functional/function_ref.h>
#include <optional>
#include <vector>
#include "client/cli/command_line.h"
#include "client/formats/files.h"
#include "core/base/status.h"

// Parses parameters, and reads the files that they name. Failures name the parameter or the file.
namespace tensorops::cli {

// The options that say how files are read.
struct InputOptions {
  Command parent;
  Command command = parent.Section("Reading files");
  const Parameter& format = command.Option("--input-format FORMAT",
                                           FormatNames(IsReadable) + " [by extension and content]");
  const Parameter& delimiter =
      command.Option("--delimiter CHARACTER", "Of a table [comma, semicolon, tab or |]");
  const Parameter& header = command.Flag("--header", "A table's first row names its columns");
  const Parameter& no_header = command.Flag("--no-header", "A table's first row is data");
  const Parameter& decimal_comma = command.Flag("--decimal-comma", "In a table, 1,5 means 1.5");
  const Parameter& keep_spaces =
      command.Flag("--keep-spaces", "Spaces around a table's unquoted fields are data");
  const Parameter& verbatim = command.Flag("--verbatim", "A table's quotes, spaces and # are data");
  const Parameter& no_verbatim =
      command.Flag("--no-verbatim", "They are quoting, padding and comments");

  absl::StatusOr<ReadOptions> Parse() const;

  // From an inline value, a file, or "-".
  absl::StatusOr<Tensor> ReadTensor(const Parameter& source, const Selection& selection) const;
  // Each row as a tensor of its own. Inline or in JSON, rows may differ in length and dtype.
  absl::StatusOr<std::vector<Tensor>> ReadRows(
      const Parameter& source, absl::FunctionRef<TypeChoice(size_t row)> choose_type) const;
};

// The options of a map that the user has chosen. The others stay as they were.
struct ChosenOptions {
  bool changes_map_options() const { return encoding || time_to_live; }
  MapOptions Over(MapOptions others) const;

  std::optional<RowEncoding> encoding = {};
  // InfiniteDuration means that rows never expire.
  std::optional<absl::Duration> time_to_live = {};
  std::optional<uint64_t> position = {};
};

struct MapOptionFlags {
  Command command;
  const Parameter& encoding =
      command.Option("--encoding NAME",
                     "Keep rows of float32 as half, bfloat16, int8 or int4; none for as they are");
  const Parameter& time_to_live = command.Option(
      "--time-to-live TIME", "Forget a row this long after its last write: 90s, 24h, or none");
  const Parameter& position = command.Option(
      "--position N", "Where the rows stand in a stream of changes [a .pb export's, else 0]");

  absl::StatusOr<ChosenOptions> Parse() const;
};

// What an option such as --dtype asks for. No shape is allowed.
absl::StatusOr<TypeChoice> ChooseDType(const Parameter& dtype);
// What an option such as --value-type asks for.
absl::StatusOr<TypeChoice> ChooseType(const Parameter& type);

// One NAME=TENSOR, or NAME:COLUMNS=FILE for some columns of a table.
struct Assignment {
  static absl::StatusOr<Assignment> Parse(const std::string& text);
  absl::StatusOr<Tensor> ReadTensor(const InputOptions& files, const TypeChoice& type) const;

  // Has NAME as its name, and TENSOR or FILE as its text.
  Parameter source;
  std::vector<std::string> columns = {};
};

// Empty if the option was not given.
std::vector<std::string> ListOf(const Parameter& parameter);

template <typename T>
std::vector<T> ToVector(const Tensor& tensor) {
  return {tensor.values<T>().begin(), tensor.values<T>().end()};
}

// From an inline value, never a file.
absl::StatusOr<Tensor> InlineTensor(const Parameter& source, const TypeChoice& choice);

// Empty if the option was not given.
template <typename T>
absl::StatusOr<std::vector<T>> ParseNumbers(const Parameter& parameter) {
  if (!parameter.given) return std::vector<T>();
  ASSIGN_OR_RETURN(const Tensor numbers, InlineTensor(parameter, {.dtype = DTypeOf<T>()}));
  return ToVector<T>(numbers);
}

// One number above zero. Zero if the option was not given.
template <typename T>
absl::StatusOr<T> ParsePositive(const Parameter& parameter) {
  if (!parameter.given) return T{0};
  ASSIGN_OR_RETURN(const std::vector<T> numbers, ParseNumbers<T>(parameter));
  if (numbers.size() == 1 && numbers[0] > 0) return numbers[0];
  return InvalidArgument("{} is {}, but needs to be one number above zero", parameter.name,
                         Quoted(parameter.text));
}

// The options that say how a map's keys, or its values, are read.
class SideOptions {
 public:
  static SideOptions Keys(const Command& command);
  static SideOptions Values(const Command& command);

  // `spec` is that of the map that they are meant for, if it is known.
  absl::StatusOr<Selection> Select(const std::optional<MapSpec>& spec) const;

  const Parameter& type() const { return type_; }
  const Parameter& columns() const { return columns_; }

 private:
  SideOptions(bool is_key, const Parameter& type, const Parameter& columns)
      : is_key_(is_key), type_(type), columns_(columns) {}

  bool is_key_;
  const Parameter& type_;
  const Parameter& columns_;
};

}  // namespace tensorops::cli
