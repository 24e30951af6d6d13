#include "client/cli/upload.h"

#include <utility>

#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {

void Progress::Update(int64_t entries, std::optional<double> fraction) {
  line_.Show(fmt::format(
      "{}{} entries, {:.0f} a second", fraction ? fmt::format("{:3.0f}%  ", *fraction * 100) : "",
      entries, static_cast<double>(entries) / absl::ToDoubleSeconds(absl::Now() - start_)));
}

int64_t CountEntries(const std::optional<MapSpec>& spec, const Tensor& keys) {
  return spec ? static_cast<int64_t>(CountRows(keys)) : 1;
}

void Uploader::TakeOptions(const MapOptions& options) {
  file_encoding_ = options.encoding;
  if (!header_.options) header_.options = options;
}

absl::Status Uploader::Begin(const std::optional<MapSpec>& spec) {
  header_.spec = spec;
  header_.position = chosen_.position.value_or(header_.position);
  if (chosen_.changes_map_options()) {
    const absl::StatusOr<MapOptions> others = InheritedOptions();
    if (!others.ok()) return failure_ = others.status();
    header_.options = chosen_.Over(*others);
  }
  absl::StatusOr<ImportStream> stream = client_.ImportMap(header_);
  if (!stream.ok()) return failure_ = stream.status();
  stream_ = *std::move(stream);
  return absl::OkStatus();
}

absl::StatusOr<MapOptions> Uploader::InheritedOptions() const {
  if (header_.options || !header_.replace) return header_.options.value_or(MapOptions());
  absl::StatusOr<MapInfo> replaced = client_.GetMap(header_.map_name);
  if (ReasonOf(replaced.status()) == Reason::kMapAbsent) return MapOptions();
  RETURN_IF_ERROR(replaced.status());
  if (replaced->spec != header_.spec) replaced->options.encoding = RowEncoding::kNone;
  return replaced->options;
}

absl::Status Uploader::Write(const MapEntries& entries) {
  return WriteTransferred({entries.keys, entries.values});
}

absl::Status Uploader::WriteTransferred(const TransferredEntries& entries) {
  // Rows of float16 and of bfloat16 are equally long, so the server could not tell.
  if (entries.is_encoded && header_.options.value_or(MapOptions()).encoding != file_encoding_) {
    return InvalidArgument(
        "its rows are encoded as {}, and load only so; for another encoding, export the map in "
        "another format",
        NameOf(file_encoding_));
  }
  count_ += CountEntries(header_.spec, entries.keys);
  progress_.Update(count_, input_.fraction_read());
  return failure_ = stream_->WriteTransferred(entries);
}

absl::StatusOr<MapInfo> UploadMap(const Client& client, ImportHeader header, Input& input) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, {&kProto}));
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(1));
  if (start.empty()) return InvalidArgument("{} is empty", input.name());
  const ChosenOptions chosen = {.position = header.position};
  Uploader uploader(client, std::move(header), input, chosen);
  const absl::Status read = ReadMap(input, {format}, {}, uploader);
  RETURN_IF_ERROR(uploader.failure());
  RETURN_IF_ERROR(read);
  return uploader.Commit();
}

}  // namespace tensorops::cli
