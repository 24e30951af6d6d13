#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "client/formats/files.h"
#include "client/io/literal.h"
#include "tests/support/matchers.h"
#include "tests/support/temp_dir.h"

// The command's readers and writers, over bytes.
namespace tensorops::cli {

using Strings = std::vector<std::string_view>;

inline absl::StatusOr<Tensor> Inline(std::string_view text, std::optional<DType> dtype = {}) {
  ASSIGN_OR_RETURN(const Literal literal, ParseInline(text));
  return ToTensor(literal, {.dtype = dtype});
}

inline absl::StatusOr<Tensor> Read(std::string_view bytes, const ReadOptions& options = {},
                                   const Selection& selection = {}) {
  Input input = Input::FromBytes("file", bytes);
  return ReadTensor(input, options, selection);
}

// The real tools wrote the binary ones. A seed's first byte is for the fuzzer.
inline std::string Seed(const std::string& name) {
  return ReadFile(TENSOROPS_SEEDS "/" + name).substr(1);
}

// Runs `write` on an output, and gives the bytes.
template <typename Write>
absl::StatusOr<std::string> Capture(Write write) {
  const TempDir directory;
  const auto output = Must(Output::Open(directory / "file"));
  RETURN_IF_ERROR(write(*output));
  RETURN_IF_ERROR(output->Commit());
  return ReadFile(directory / "file");
}

inline absl::StatusOr<std::string> Written(const Format& format, const Tensor& tensor) {
  return Capture([&](Output& output) { return WriteTensor(output, format, tensor); });
}

struct Loaded final : MapSink {
  void TakeSummary(const ReadSummary& given) override { summary = given; }
  absl::Status Begin(const std::optional<MapSpec>& map_spec) override {
    spec = map_spec;
    return absl::OkStatus();
  }
  absl::Status Write(const MapEntries& entries) override {
    batches.push_back(entries);
    return absl::OkStatus();
  }

  ReadSummary summary;
  std::optional<MapSpec> spec;
  std::vector<MapEntries> batches;
};

inline absl::StatusOr<Loaded> LoadInput(Input input, const ReadOptions& options,
                                        MapSelection selection) {
  selection.keys.columns_option = "--key-columns";
  selection.values.columns_option = "--value-columns";
  selection.keys.type.is_key = true;
  Loaded loaded;
  RETURN_IF_ERROR(ReadMap(input, options, selection, loaded));
  return loaded;
}

inline absl::StatusOr<Loaded> Load(std::string_view bytes, const ReadOptions& options = {},
                                   MapSelection selection = {}, const std::string& name = "file") {
  return LoadInput(Input::FromBytes(name, bytes), options, std::move(selection));
}

inline absl::StatusOr<std::string> Exported(const Format& format, const MapInfo& info,
                                            const std::vector<MapEntries>& batches) {
  return Capture([&](Output& output) -> absl::Status {
    ASSIGN_OR_RETURN(const auto writer, MakeMapWriter(output, format, info));
    for (const MapEntries& entries : batches) RETURN_IF_ERROR(writer->Write(entries));
    return writer->Finish();
  });
}

}  // namespace tensorops::cli
