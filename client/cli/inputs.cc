#include "client/cli/inputs.h"
#include <absl/strings/ascii.h>
#include <sys/stat.h>
#include "client/formats/files.h"
#include "client/io/literal.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// Whether an argument names a file. Its spelling decides, so that a mistyped file name is an error,
// not a string.
absl::StatusOr<bool> NamesFile(const Parameter& source) {
  const std::string& text = source.text;
  if (text.find_first_of("[\"'") == 0) return false;
  // Other extensions name a file only if it exists, so that "weights.npz" can be an inline string.
  const Format* const format = FormatOfExtension(text);
  if (text == "-" || text.find('/') != text.npos || text.ends_with(".txt") ||
      (format != nullptr && format != &kSafetensors)) {
    return true;
  }
  struct stat status = {};
  if (stat(text.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || IsNumber(text)) return false;
  if (HasDataExtension(text)) return true;
  return InvalidArgument("{0} is {1}, which is also a file; write ./{1} for the file, or '\"{1}\"'",
                         source.name, text);
}

template <typename T>
absl::StatusOr<T> Named(std::string_view name, absl::StatusOr<T> result) {
  if (!result.ok()) return WithContext(name, result.status());
  return result;
}

absl::StatusOr<std::vector<Tensor>> RowsOf(const Literal& list,
                                           absl::FunctionRef<TypeChoice(size_t)> choose_type) {
  if (list.kind != Literal::Kind::kList) return InvalidArgument("it needs to be a list of lists");
  std::vector<Tensor> rows;
  for (const Literal& item : list.items) {
    ASSIGN_OR_RETURN(Tensor row, Named(fmt::format("list {}", rows.size() + 1),
                                       ToTensor(item, choose_type(rows.size()))));
    rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace

absl::StatusOr<ReadOptions> InputOptions::Parse() const {
  ReadOptions options = {.decimal_comma = decimal_comma.given, .keeps_spaces = keep_spaces.given};
  if (format.given) {
    options.format = FindFormat(absl::AsciiStrToLower(format.text), IsReadable);
    if (!options.format) {
      return InvalidArgument("--input-format is {}, but needs to be {}", Quoted(format.text),
                             FormatNames(IsReadable));
    }
  }
  if (delimiter.text == "\\t") {
    options.delimiter = '\t';
  } else if (delimiter.text.size() == 1) {
    options.delimiter = delimiter.text[0];
  } else if (delimiter.given) {
    return InvalidArgument("--delimiter is {}, but needs to be one ASCII character, or \\t",
                           Quoted(delimiter.text));
  }
  if (header.given && no_header.given)
    return InvalidArgument("give --header or --no-header, not both");
  if (header.given || no_header.given) options.has_header = header.given;
  if (verbatim.given && no_verbatim.given)
    return InvalidArgument("give --verbatim or --no-verbatim, not both");
  if (verbatim.given || no_verbatim.given) options.is_verbatim = verbatim.given;
  return options;
}

MapOptions ChosenOptions::Over(MapOptions others) const {
  others.encoding = encoding.value_or(others.encoding);
  if (time_to_live) others.time_to_live = time_to_live;
  if (time_to_live == absl::InfiniteDuration()) others.time_to_live.reset();
  return others;
}

absl::StatusOr<ChosenOptions> MapOptionFlags::Parse() const {
  ChosenOptions chosen;
  if (encoding.given) {
    ASSIGN_OR_RETURN(chosen.encoding, ParseEncoding(encoding.name, encoding.text));
  }
  if (position.given) {
    ASSIGN_OR_RETURN(const std::vector<uint64_t> numbers, ParseNumbers<uint64_t>(position));
    if (numbers.size() != 1) {
      return InvalidArgument("{} is {}, but needs to be one number", position.name,
                             Quoted(position.text));
    }
    chosen.position = numbers[0];
  }
  if (!time_to_live.given) return chosen;
  absl::Duration time = absl::InfiniteDuration();
  if (time_to_live.text != "none" && !absl::ParseDuration(time_to_live.text, &time)) {
    return InvalidArgument("{} is {}, but needs a time such as 90s, 30m or 24h, or none",
                           time_to_live.name, Quoted(time_to_live.text));
  }
  chosen.time_to_live = time;
  return chosen;
}

absl::StatusOr<Tensor> InputOptions::ReadTensor(const Parameter& source,
                                                const Selection& selection) const {
  ASSIGN_OR_RETURN(const ReadOptions options, Parse());
  ASSIGN_OR_RETURN(const bool is_file, NamesFile(source));
  if (is_file) {
    ASSIGN_OR_RETURN(Input input, Input::Open(source.text));
    return cli::ReadTensor(input, options, selection);
  }
  if (!selection.columns.empty()) {
    return InvalidArgument("{} is an inline value, but only a table has columns", source.name);
  }
  return InlineTensor(source, selection.type);
}

absl::StatusOr<std::vector<Tensor>> InputOptions::ReadRows(
    const Parameter& source, absl::FunctionRef<TypeChoice(size_t)> choose_type) const {
  ASSIGN_OR_RETURN(const bool is_file, NamesFile(source));
  if (!is_file) {
    ASSIGN_OR_RETURN(const Literal list, Named(source.name, ParseInline(source.text)));
    return Named(source.name, RowsOf(list, choose_type));
  }
  ASSIGN_OR_RETURN(const ReadOptions options, Parse());
  ASSIGN_OR_RETURN(Input input, Input::Open(source.text));
  ASSIGN_OR_RETURN(const Format* const file_format,
                   Named(input.name(), ChooseInputFormat(input, options)));
  if (file_format->read_list) {
    ASSIGN_OR_RETURN(const Literal list, Named(input.name(), file_format->read_list(input)));
    return Named(input.name(), RowsOf(list, choose_type));
  }
  ASSIGN_OR_RETURN(const Tensor matrix, cli::ReadTensor(input, options, {choose_type(0)}));
  if (matrix.rank() == 0 || matrix.size() == 0) {
    return InvalidArgument("{}: it needs rows of elements", input.name());
  }
  std::vector<Tensor> rows;
  for (size_t i = 0; i < CountRows(matrix); ++i) {
    const Tensor row = matrix.Rows(i, 1);
    ASSIGN_OR_RETURN(rows.emplace_back(), row.Reshape({static_cast<int64_t>(row.size())}));
  }
  return rows;
}

absl::StatusOr<Assignment> Assignment::Parse(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == text.npos) {
    return InvalidArgument("an input is {}, but needs to be NAME=TENSOR", Quoted(text));
  }
  const size_t colon = std::min(text.find(':'), equals);
  Assignment assignment = {{text.substr(0, colon), true, text.substr(equals + 1)}};
  if (colon != equals) assignment.columns = SplitList(text.substr(colon + 1, equals - colon - 1));
  return assignment;
}

absl::StatusOr<Tensor> Assignment::ReadTensor(const InputOptions& files,
                                              const TypeChoice& type) const {
  const std::string with_columns = source.name + ":COLUMNS=FILE";
  return files.ReadTensor(source, {type, columns, with_columns});
}

absl::StatusOr<TypeChoice> ChooseDType(const Parameter& dtype) {
  TypeChoice choice = {.option = dtype.name};
  if (dtype.given) {
    ASSIGN_OR_RETURN(choice.dtype, Named(dtype.name, ParseDType(dtype.text)));
  }
  return choice;
}

absl::StatusOr<TypeChoice> ChooseType(const Parameter& type) {
  if (!type.given) return TypeChoice{.option = type.name};
  ASSIGN_OR_RETURN(const WrittenType written, Named(type.name, ParseType(type.text)));
  return TypeChoice{.dtype = written.dtype, .shape = written.shape, .option = type.name};
}

std::vector<std::string> ListOf(const Parameter& parameter) {
  return parameter.given ? SplitList(parameter.text) : std::vector<std::string>();
}

absl::StatusOr<Tensor> InlineTensor(const Parameter& source, const TypeChoice& choice) {
  ASSIGN_OR_RETURN(const Literal literal, Named(source.name, ParseInline(source.text)));
  return Named(source.name, ToTensor(literal, choice));
}

SideOptions SideOptions::Keys(const Command& command) {
  const Parameter& type =
      command.Option("--key-type TYPE", "Such as int64 or string [the map's, else inferred]");
  return {true, type,
          command.Option("--key-columns LIST", "Names, 3 or 2-5; or the name of an array")};
}

SideOptions SideOptions::Values(const Command& command) {
  const Parameter& type =
      command.Option("--value-type TYPE", "Such as float16 or 'int32[2,2]' [the same]");
  return {false, type,
          command.Option("--value-columns LIST", "Names, 3 or 2-5; or the name of an array")};
}

absl::StatusOr<Selection> SideOptions::Select(const std::optional<MapSpec>& spec) const {
  Selection selection = {.columns = ListOf(columns_), .columns_option = columns_.name};
  ASSIGN_OR_RETURN(selection.type, ChooseType(type_));
  selection.type.is_key = is_key_;
  if (spec) {
    const TensorSpec& side = is_key_ ? spec->key : spec->value;
    selection.type.expected_dtype = side.dtype;
    selection.type.expected_shape = side.shape;
  }
  return selection;
}

}  // namespace tensorops::cli
