#include <absl/strings/numbers.h>

#include <utility>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/cli/upload.h"
#include "client/formats/table_file.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

constexpr int64_t kMostPaddedWidth = 1 << 20;

// Sends a table as its file is read. Nothing changes on the server before Commit.
class TableUploader {
 public:
  TableUploader(const Client& client, TableHeader header, const TableSelection& selection,
                const Input& input)
      : client_(client), header_(std::move(header)), selection_(selection), input_(input) {}

  absl::Status Write(const NamedTensors& batch) {
    if (!stream_) {
      header_.schema = {batch[0].first, batch[0].second.dtype()};
      for (const auto& [name, rows] : std::span(batch).subspan(1)) {
        header_.schema.columns.push_back({name, RowSpec(rows), selection_.Of(name).fill});
      }
      RETURN_IF_ERROR(failure_ = Open());
    }
    count_ += batch[0].second.shape()[0];
    progress_.Update(count_, input_.fraction_read());
    return failure_ = stream_->Write({batch[0].second, {batch.begin() + 1, batch.end()}});
  }

  // Without any rows, the schema is that of the header.
  absl::StatusOr<TableInfo> Commit() {
    if (!stream_) RETURN_IF_ERROR(Open());
    return stream_->Commit();
  }

  int64_t count() const { return count_; }
  // The server's error, if any. The reader returns it too, but prefixed with the file's name.
  const absl::Status& failure() const { return failure_; }

 private:
  absl::Status Open() {
    for (const auto& [name, choice] : selection_.choices) {
      const bool was_given = choice.type.dtype || (choice.fill && !choice.type.expected_dtype);
      if (!was_given || name == selection_.key || header_.schema.Find(name) != nullptr) continue;
      return InvalidArgument("--pad or --type has {}, which is not a column", Quoted(name));
    }
    ASSIGN_OR_RETURN(stream_, client_.LoadTable(header_));
    return absl::OkStatus();
  }

  const Client& client_;
  TableHeader header_;
  const TableSelection& selection_;
  const Input& input_;
  std::optional<TableStream> stream_;
  Progress progress_;
  int64_t count_ = 0;
  absl::Status failure_;
};

// COLUMN=WIDTH,FILL, where both the column and the fill may have any character.
absl::Status AddPadding(const std::string& text, TableSelection& selection) {
  for (size_t equals = text.find('='); equals != text.npos; equals = text.find('=', equals + 1)) {
    const size_t comma = text.find(',', equals);
    int64_t width = 0;
    if (comma == text.npos ||
        !absl::SimpleAtoi(text.substr(equals + 1, comma - equals - 1), &width) || width < 1 ||
        width > kMostPaddedWidth) {
      continue;
    }
    ColumnChoice& choice = selection.choices[text.substr(0, equals)];
    choice.type.expected_shape = Shape{width};
    choice.fill = text.substr(comma + 1);
    return absl::OkStatus();
  }
  return InvalidArgument("--pad is {}, but needs COLUMN=WIDTH,FILL with a width from 1 to {}",
                         Quoted(text), kMostPaddedWidth);
}

struct LoadTable {
  Command command;
  const Parameter& name = command.Argument("NAME", "The table");
  const Parameter& file = command.Argument("FILE", "CSV, TSV, JSON Lines or Parquet");
  const Parameter& key = command.RequiredOption("--key COLUMN", "The column of ids");
  const Parameter& columns =
      command.RepeatedOption("--column COLUMN", "Load only this one; repeat it for more [all]");
  const Parameter& pads =
      command.RepeatedOption("--pad COLUMN=WIDTH,FILL", "Pad this column's lists; may be repeated");
  const Parameter& types =
      command.RepeatedOption("--type COLUMN=DTYPE", "Such as year=float32; may be repeated");
  const Parameter& position =
      command.Option("--position N", "Where the rows stand in a stream of changes [0]");
  Command replacing = command.Section("Replacing a table");
  const Parameter& replace = replacing.Flag("--replace", "Take the place of a table of this name");
  const Parameter& allow_empty = replacing.Flag("--allow-empty", "Even with no rows");
  const Parameter& allow_spec_change =
      replacing.Flag("--allow-spec-change", "Even with other types, or without some columns");
  InputOptions files{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const ReadOptions options, files.Parse());
    ASSIGN_OR_RETURN(const TableHeader header, Header(client));
    ASSIGN_OR_RETURN(const TableSelection selection, Select(header.schema));
    ASSIGN_OR_RETURN(Input input, Input::Open(file.text));
    ASSIGN_OR_RETURN(const TableInfo table, Upload(client, header, input, options, selection));
    return Print("Loaded " + Synopsis(table));
  }

  // The line of progress is gone when this returns.
  absl::StatusOr<TableInfo> Upload(const Client& client, const TableHeader& header, Input& input,
                                   const ReadOptions& options,
                                   const TableSelection& selection) const {
    TableUploader uploader(client, header, selection, input);
    const absl::Status read = ReadTable(input, options, selection, [&](const NamedTensors& batch) {
      return uploader.Write(batch);
    });
    RETURN_IF_ERROR(uploader.failure());
    RETURN_IF_ERROR(read);
    if (uploader.count() != 0 || (allow_empty.given && !header.schema.columns.empty())) {
      return uploader.Commit();
    }
    return InvalidArgument("{} has no rows{}", input.name(),
                           header.schema.columns.empty()
                               ? " to infer types from"
                               : "; give --allow-empty to replace a table with none");
  }

  // With the schema of the table that is replaced, if there is one.
  absl::StatusOr<TableHeader> Header(const Client& client) const {
    TableHeader header = {name.text, {}, replace.given, allow_spec_change.given, allow_empty.given};
    if (position.given && !absl::SimpleAtoi(position.text, &header.position)) {
      return InvalidArgument("--position is {}, but needs to be a whole number from 0",
                             Quoted(position.text));
    }
    ASSIGN_OR_RETURN(const std::vector<TableInfo> old, client.ListTables(name.text));
    if (old.empty() || old[0].name != name.text) return header;
    if (!replace.given) {
      return InvalidArgument("table {} exists; give --replace to replace it", Quoted(name.text));
    }
    header.schema = old[0].schema;
    return header;
  }

  absl::StatusOr<TableSelection> Select(const TableSchema& old) const {
    TableSelection selection = {key.text, columns.texts};
    if (!old.columns.empty() && !allow_spec_change.given) {
      selection.choices[key.text].type.expected_dtype = old.key_dtype;
      for (const TableColumn& column : old.columns) {
        ColumnChoice& choice = selection.choices[column.name];
        choice.type.expected_dtype = column.spec.dtype;
        choice.type.expected_shape = column.spec.shape;
        choice.fill = column.fill;
      }
    }
    for (const std::string& pad : pads.texts) RETURN_IF_ERROR(AddPadding(pad, selection));
    for (const std::string& type : types.texts) {
      const size_t equals = type.rfind('=');
      if (equals == type.npos) {
        return InvalidArgument("--type is {}, but needs COLUMN=DTYPE", Quoted(type));
      }
      ASSIGN_OR_RETURN(selection.choices[type.substr(0, equals)].type.dtype,
                       ParseDType(type.substr(equals + 1)));
    }
    return selection;
  }
};

struct ListTables {
  Command command;
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::vector<TableInfo> tables, client.ListTables());
    return report.Print(tables);
  }
};

struct DeleteTable {
  Command command;
  const Parameter& name = command.Argument("NAME", "The table");

  absl::Status Run(const Client& client) const {
    RETURN_IF_ERROR(client.DeleteTable(name.text));
    return Print(fmt::format("Deleted {}\n", Printable(name.text)));
  }
};

}  // namespace

void AddTableCommands(const Command& table) {
  table.Add<LoadTable>("load",
                       {"Build a table from a file, and replace all its columns in one step",
                        "tensorops table load items items.csv --key item --pad tags=8,0\n"
                        "tensorops table load items items.parquet --key item --replace"});
  table.Add<ListTables>("list", {"Give the tables, with their columns", "tensorops table list"});
  table.Add<DeleteTable>("delete", {"Remove a table and its maps", "tensorops table delete items"});
}

}  // namespace tensorops::cli
