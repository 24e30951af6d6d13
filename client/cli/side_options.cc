#include "client/cli/side_options.h"

#include "client/cli/inputs.h"

namespace tensorops::cli {

SideOptions SideOptions::Keys(const Command& command) {
  const Parameter& type =
      command.Option("--key-type TYPE", "Such as int64 or string [the map's, else inferred]");
  return {true, type, command.Option("--key-columns LIST", "Of a table: names, 3 or 2-5")};
}

SideOptions SideOptions::Values(const Command& command) {
  const Parameter& type =
      command.Option("--value-type TYPE", "Such as float16 or 'int32[2,2]' [the same]");
  return {false, type, command.Option("--value-columns LIST", "Of a table: names, 3 or 2-5")};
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
