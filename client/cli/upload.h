#pragma once

#include <absl/status/statusor.h>
#include <absl/time/clock.h>

#include <optional>

#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/formats/format.h"
#include "tensorops/client.h"

// Uploading a map from its file to the server.
namespace tensorops::cli {

// Shows the progress of a load or an export.
class Progress {
 public:
  void Update(int64_t entries, std::optional<double> fraction);

 private:
  const absl::Time start_ = absl::Now();
  StatusLine line_;
};

int64_t CountEntries(const std::optional<MapSpec>& spec, const Tensor& keys);

// Sends a map as its file is read. Nothing changes on the server before Commit.
class Uploader final : public MapSink {
 public:
  // The chosen options take the place of those of the file, or else of the map that is replaced.
  // `input` shows the progress.
  Uploader(const Client& client, ImportHeader header, const Input& input, ChosenOptions chosen = {})
      : client_(client), header_(std::move(header)), input_(input), chosen_(chosen) {}

  void TakeOptions(const MapOptions& options) override;
  void TakePosition(uint64_t position) override { header_.position = position; }
  absl::Status Begin(const std::optional<MapSpec>& spec) override;
  absl::Status Write(const MapEntries& entries) override;
  absl::Status WriteTransferred(const TransferredEntries& entries) override;

  // Needs a successful Begin.
  absl::StatusOr<MapInfo> Commit() { return stream_->Commit(); }

  // The server's error, if any. The reader returns it too, but prefixed with the file's name.
  const absl::Status& failure() const { return failure_; }

 private:
  absl::StatusOr<MapOptions> InheritedOptions() const;

  const Client& client_;
  ImportHeader header_;
  const Input& input_;
  const ChosenOptions chosen_;
  RowEncoding file_encoding_ = RowEncoding::kNone;
  std::optional<ImportStream> stream_;
  Progress progress_;
  int64_t count_ = 0;
  absl::Status failure_;
};

// Imports a .pb export, with its types, options and rows as they are, at the header's position.
absl::StatusOr<MapInfo> UploadMap(const Client& client, ImportHeader header, Input& input);

}  // namespace tensorops::cli
