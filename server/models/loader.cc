#include "server/models/loader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "server/models/trial.h"

namespace tensorops::server {
namespace {

// With two, one large model does not hold up all others.
constexpr size_t kLoaderThreads = 2;
// The wait before another attempt. It is long if the last may have used up the machine's memory.
constexpr std::chrono::milliseconds kShortRetryDelay(250);
constexpr std::chrono::milliseconds kLongRetryDelay(30'000);
// What loading a file may take. Tree ensembles, whose numbers are tightly packed, grow the most.
constexpr size_t kLoadBytes = 512 * kMiB;
constexpr size_t kLoadBytesPerFileByte = 32;

absl::Status StoreCannotHoldModel(const Quota& memory, std::string_view need) {
  return Error(Reason::kStoreFull,
               "loading it takes {} bytes, but the store holds {} of {} (--max-map-bytes)", need,
               memory.used(), memory.limit());
}

// Tries the file in a child, and reserves what a load takes at its peak.
absl::StatusOr<TrialReport> TryAndReserve(const OpContext& context, const MemoryFile& file,
                                          size_t file_bytes, LoadPurpose purpose,
                                          Reservation& memory) {
  const Quota& quota = memory.quota();
  const size_t most = kLoadBytes + kLoadBytesPerFileByte * file_bytes;
  const size_t free =
      purpose == LoadPurpose::kServe ? most : quota.limit() - std::min(quota.limit(), quota.used());
  const absl::StatusOr<TrialReport> report = TryModel(context, file, std::min(most, free));
  if (absl::IsResourceExhausted(report.status()) &&
      ReasonOf(report.status()) == Reason::kUnspecified) {
    if (free < most) return StoreCannotHoldModel(quota, fmt::format("over {}", free));
    return Error(Reason::kTooLarge, "loading its {} bytes takes over {}", file_bytes, most);
  }
  RETURN_IF_ERROR(report.status());
  if (purpose == LoadPurpose::kServe) {
    memory.Resize(report->peak_bytes);
  } else if (!memory.TryGrow(report->peak_bytes)) {
    return StoreCannotHoldModel(quota, std::to_string(report->peak_bytes));
  }
  return report;
}

}  // namespace

std::shared_future<absl::Status> StoredModel::attempt() const {
  Lock lock(mutex_);
  return attempt_;
}

std::shared_ptr<std::promise<absl::Status>> StoredModel::BeginAttempt() {
  Lock lock(mutex_);
  if (Clock::now() < next_attempt_) return nullptr;
  next_attempt_ = Clock::time_point::max();
  auto outcome = std::make_shared<std::promise<absl::Status>>();
  attempt_ = outcome->get_future();
  return outcome;
}

absl::Status StoredModel::Attempt() {
  const absl::Status status = WithContext(label_, Load());
  if (status.ok() || purpose_ == LoadPurpose::kPublish || !abandoned_.Check().ok()) return status;
  if (absl::IsInvalidArgument(status) || ReasonOf(status) == Reason::kTooLarge) {
    spdlog::error("disabling a version: {}", MessageOf(status));
    return Error(absl::StatusCode::kFailedPrecondition, "the version is disabled: {}",
                 MessageOf(status));
  }
  Lock lock(mutex_);
  const bool was_cheap = ReasonOf(status) != Reason::kUnspecified;
  next_attempt_ = Clock::now() + (was_cheap ? kShortRetryDelay : kLongRetryDelay);
  if (!std::exchange(has_warned_, true)) spdlog::warn("will load again: {}", MessageOf(status));
  return status;
}

absl::Status StoredModel::Load() {
  const OpContext context(nullptr, {}, &abandoned_);
  RETURN_IF_ERROR(context.CheckWanted());
  ASSIGN_OR_RETURN(const auto maps, store_.OpenByIds(context, {&map_id_, 1}));
  if (maps[0] == nullptr) return Error(Reason::kMapAbsent, "its map has been deleted");
  ASSIGN_OR_RETURN(MemoryFile file, ReadModelFile(context, *maps[0]));
  ASSIGN_OR_RETURN(const std::string_view bytes, file.Contents());

  Reservation memory(store_.memory());
  ASSIGN_OR_RETURN(const TrialReport report,
                   TryAndReserve(context, file, bytes.size(), purpose_, memory));
  ASSIGN_OR_RETURN(std::unique_ptr<onnx::Model> model, onnx::Model::Load(context, bytes));
  memory.Resize(report.kept_bytes);
  for (size_t run = 0; run < onnx::kWarmUpRuns; ++run) {
    OpContext warm_up(nullptr, Budget(kWarmUpBytes), &abandoned_);
    if (report.warmed_up.at(run)) onnx::WarmUp(warm_up, *model, run).IgnoreError();
  }

  Lock lock(mutex_);
  RETURN_IF_ERROR(context.CheckWanted());
  spdlog::info("loaded {}, which takes {} bytes", label_, report.kept_bytes);
  memory_.emplace(std::move(memory));
  traits_ = report.traits;
  model_ = std::move(model);
  loaded_.store(model_.get(), std::memory_order_release);
  return absl::OkStatus();
}

std::shared_ptr<const onnx::Model> StoredModel::Abandon() {
  Lock lock(mutex_);
  abandoned_.Cancel();
  loaded_ = nullptr;
  memory_.reset();
  return std::move(model_);
}

std::shared_ptr<StoredModel> ModelLoader::Find(MapStore& store, uint64_t map_id, std::string label,
                                               LoadPurpose purpose) {
  Lock lock(mutex_);
  if (std::shared_ptr<StoredModel> handle = handles_[map_id].lock()) return handle;
  if (threads_ == nullptr) {
    threads_ = std::make_unique<ThreadPool>("model-loader", kLoaderThreads,
                                            ThreadPool::Priority::kBackground);
  }
  const auto model = std::make_shared<StoredModel>(store, map_id, std::move(label), purpose);
  std::shared_ptr<StoredModel> handle(model.get(),
                                      [this, model](StoredModel*) { Release(*model); });
  handles_[map_id] = handle;
  return handle;
}

void ModelLoader::LoadIfDue(StoredModel& model) {
  const auto outcome = model.model() == nullptr ? model.BeginAttempt() : nullptr;
  if (outcome == nullptr) return;
  ++attempts_;
  Lock lock(mutex_);
  threads_->Submit([this, owned = model.shared_from_this(), outcome] {
    outcome->set_value(owned->Attempt());
    --attempts_;
  });
}

void ModelLoader::Release(StoredModel& model) {
  std::shared_ptr<const onnx::Model> session = model.Abandon();
  Lock lock(mutex_);
  std::erase_if(handles_, [](const auto& entry) { return entry.second.expired(); });
  if (threads_ != nullptr) threads_->Submit([session = std::move(session)] {});
}

void ModelLoader::Stop() {
  std::unique_ptr<ThreadPool> threads;
  std::map<uint64_t, std::weak_ptr<StoredModel>> handles;
  {
    Lock lock(mutex_);
    threads.swap(threads_);
    handles.swap(handles_);
  }
  for (const auto& [id, handle] : handles) {
    if (const std::shared_ptr<StoredModel> model = handle.lock()) model->Abandon();
  }
}

}  // namespace tensorops::server
