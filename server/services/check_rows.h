#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <set>
#include <string>

#include "core/base/mutex.h"
#include "server/calls/call.h"
#include "tensorops/v1/pipeline.pb.h"

namespace tensorops::server {

// The rows that a publish's checks read in place of a followed map. It serves only lookups, and
// notes their keys. Thread-safe.
class CheckRows final : public Map {
 public:
  // SPEC_CHANGE unless they have the spec of `followed`.
  static absl::StatusOr<std::shared_ptr<CheckRows>> Decode(Call& call, const v1::CheckRows& message,
                                                           const MapBinding& followed);
  explicit CheckRows(MapRecord record) : record_(std::move(record)) {}

  // A batch of all that have been looked up, without repeats.
  absl::StatusOr<Tensor> KeysRead(Budget& budget) const;

  const MapRecord& record() const override { return record_; }
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override;

  absl::StatusOr<MapInfo> Describe(const OpContext&) const override { return OnlyLookups(); }
  absl::StatusOr<size_t> Write(const OpContext&, const Mutation&) override { return OnlyLookups(); }
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext&) override {
    return OnlyLookups();
  }
  absl::StatusOr<Swept> Sweep(const OpContext&, int64_t, size_t) override { return OnlyLookups(); }

 private:
  static absl::Status OnlyLookups() { return absl::InternalError("check rows serve only lookups"); }

  const MapRecord record_;
  std::map<std::string, Blob, std::less<>> rows_;
  mutable Mutex mutex_;
  mutable std::set<std::string, std::less<>> keys_read_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
