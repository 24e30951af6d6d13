#pragma once

#include <absl/status/statusor.h>

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace tensorops::cli {

// Where a result goes. A regular file appears whole at Commit or not at all, and until then any
// file of that name is left as it was. Standard output, pipes and devices are written as they go.
class Output {
 public:
  // "-" is standard output.
  static absl::StatusOr<std::unique_ptr<Output>> Open(const std::string& path);

  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output();

  bool is_terminal() const { return is_terminal_; }
  bool SharesTargetWith(const Output& other) const {
    return target_.empty() ? name_ == other.name_ : target_ == other.target_;
  }

  // On a terminal, control characters are shown as escapes.
  absl::Status Write(std::string_view bytes);
  // The part of Commit that a full disk can fail. A run with several outputs flushes them all
  // before it commits any.
  absl::Status Flush();
  absl::Status Commit();

 private:
  explicit Output(std::string name) : name_(std::move(name)) {}

  absl::Status OpenDraft();

  std::string name_;
  std::FILE* file_ = nullptr;
  bool is_terminal_ = false;
  // The file that Commit replaces, and the draft's name beside it. Empty if written as it goes.
  std::string target_;
  std::string draft_;
  bool draft_has_name_ = false;
};

}  // namespace tensorops::cli
