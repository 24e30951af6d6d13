#include "core/maps/local/journal.h"

namespace tensorops {
namespace {

class NullSnapshotWriter final : public SnapshotWriter {
 public:
  absl::Status Add(const Rows&) override { return absl::OkStatus(); }
  absl::StatusOr<uint64_t> Finish() override { return 0; }
};

class ForgetfulJournal final : public Journal {
 public:
  absl::StatusOr<StoredCatalog> LoadCatalog() override { return StoredCatalog(); }
  absl::StatusOr<LogEnd> Replay(const StoredMap&,
                                absl::FunctionRef<absl::Status(const Mutation&)>) override {
    return LogEnd();
  }
  absl::Status StartWriting() override { return absl::OkStatus(); }
  absl::StatusOr<std::unique_ptr<SnapshotWriter>> NewSnapshot(uint64_t, uint64_t) override {
    return std::make_unique<NullSnapshotWriter>();
  }
  absl::Status Append(uint64_t, uint64_t, std::span<const Mutation* const>) override {
    return absl::OkStatus();
  }
  absl::Status AppendChanges(std::span<const LoggedChange>, uint64_t) override {
    return absl::OkStatus();
  }
  absl::Status SaveCatalog(const StoredCatalog&) override { return absl::OkStatus(); }
  void Discard(uint64_t, std::optional<Checkpoint>) override {}
};

}  // namespace

std::unique_ptr<Journal> NoJournal() { return std::make_unique<ForgetfulJournal>(); }

}  // namespace tensorops
