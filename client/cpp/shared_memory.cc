#include "client/cpp/shared_memory.h"

#include <absl/time/clock.h>
#include <fcntl.h>
#include <google/protobuf/empty.pb.h>
#include <google/protobuf/unknown_field_set.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/shared_tensors.h"
#include "wire/tensor_decoder.h"

namespace tensorops::client_internal {
namespace {

constexpr Method kRegisterRegion{"/inference.GRPCInferenceService/SystemSharedMemoryRegister",
                                 Effect::kWrite};
constexpr size_t kSharedAlignment = 64;
constexpr size_t kSmallestRegion = 64 * kKiB;
constexpr size_t kLargestRegion = 1024 * kMiB;
// Counts calls in flight and results that are still held. Further calls use the socket.
constexpr size_t kMaxRegions = 32;
constexpr absl::Duration kPauseWhenFull = absl::Seconds(5);

// How often this process, or the one that it was forked from, has forked.
uint64_t CountForks() {
  static std::atomic<uint64_t> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork([] { ++forks; }, nullptr, nullptr);
  return forks;
}

// The server keeps a region while this process holds its file lock, which ends with the process.
struct Region {
  Region() = default;
  Region(const Region&) = delete;
  ~Region() {
    if (memory != MAP_FAILED) munmap(memory, size);
    if (descriptor == -1) return;
    // A forked child shares the lock, and would keep it held.
    if (getpid() == owner) {
      if (!is_registered) shm_unlink(key.c_str());
      flock(descriptor, LOCK_UN);
    }
    close(descriptor);
  }

  // Returns an errno, or zero on success.
  int Open(const std::string& prefix, size_t bytes) {
    std::random_device entropy;
    key = fmt::format("{}-{:08x}{:08x}{:08x}{}", prefix, entropy(), entropy(), entropy(),
                      wire::kLockedRegionSuffix);
    size = bytes;
    descriptor = shm_open(key.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
    if (descriptor == -1 || flock(descriptor, LOCK_SH) != 0) return errno;
    // Without preallocation, a full /dev/shm would raise SIGBUS at the first write.
    if (const int error = posix_fallocate(descriptor, 0, static_cast<off_t>(size))) return error;
    memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return memory == MAP_FAILED ? errno : 0;
  }

  const pid_t owner = getpid();
  std::string key;
  size_t size = 0;
  int descriptor = -1;
  void* memory = MAP_FAILED;
  // A registered region's file has been unlinked.
  bool is_registered = false;
};

// Strings do not count, since they go through the socket.
size_t RegionBytesFor(const ByName<Tensor>& tensors) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.dtype() != DType::kString) bytes += RoundUp(tensor.bytes().size(), kSharedAlignment);
  }
  return bytes;
}

}  // namespace

// The regions of one client, on its one server. Thread-safe.
class SharedRegions {
 public:
  explicit SharedRegions(std::string prefix) : prefix_(std::move(prefix)) {}

  // Returns null if no region is available. A region must be returned with GiveBack.
  absl::StatusOr<std::unique_ptr<Region>> Take(size_t input_bytes) {
    size_t size = 0;
    {
      const Lock lock(mutex_);
      size = std::bit_ceil(std::max(input_bytes + output_bytes_, kSmallestRegion));
      if (size > kLargestRegion) return std::unique_ptr<Region>();
      while (!free_.empty()) {
        std::unique_ptr<Region> region = std::move(free_.back());
        free_.pop_back();
        if (region->size < size) continue;
        ++taken_;
        return region;
      }
      if (taken_ >= kMaxRegions || absl::Now() < full_until_) return std::unique_ptr<Region>();
      ++taken_;
    }
    auto region = std::make_unique<Region>();
    const int error = region->Open(prefix_, size);
    if (error == 0) return region;
    GiveBack(nullptr);
    if (error != ENOSPC) {
      return Error(absl::StatusCode::kFailedPrecondition, "cannot make the shared memory {}: {}",
                   region->key, std::generic_category().message(error));
    }
    NoteFull(fmt::format("/dev/shm has no space for {} bytes", size));
    return std::unique_ptr<Region>();
  }

  // Pass null for a region that must not be used again.
  void GiveBack(std::unique_ptr<Region> region) {
    const Lock lock(mutex_);
    --taken_;
    if (region) free_.push_back(std::move(region));
  }

  void NoteOutputs(size_t bytes) {
    const Lock lock(mutex_);
    output_bytes_ = std::max(output_bytes_, bytes);
  }

  void NoteFull(std::string_view cause) {
    const Lock lock(mutex_);
    full_until_ = absl::Now() + kPauseWhenFull;
    shortage_ = cause;
  }

  std::string TakeShortage() {
    const Lock lock(mutex_);
    return std::exchange(shortage_, {});
  }

  // A server that has lost one region has most likely lost them all.
  void NoteLost() {
    const Lock lock(mutex_);
    free_.clear();
  }

 private:
  const std::string prefix_;
  Mutex mutex_;
  std::vector<std::unique_ptr<Region>> free_ ABSL_GUARDED_BY(mutex_);
  size_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
  // The largest size that a call's outputs have needed.
  size_t output_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time full_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::string shortage_ ABSL_GUARDED_BY(mutex_);
};

// Holds a region for one call, and then for as long as its result lives.
class RegionLoan : public std::enable_shared_from_this<RegionLoan> {
 public:
  RegionLoan(const std::shared_ptr<SharedRegions>& regions, std::unique_ptr<Region> region)
      : regions_(regions), region_(std::move(region)) {}
  RegionLoan(const RegionLoan&) = delete;
  ~RegionLoan() {
    const std::shared_ptr<SharedRegions> regions = regions_.lock();
    if (regions == nullptr || getpid() != region_->owner) return;
    // A child that was forked meanwhile has the result too, in the same memory.
    regions->GiveBack(is_reusable_ && CountForks() == forks_ ? std::move(region_) : nullptr);
  }

  Request Begin(Request run, ByName<Tensor> inputs) {
    run_ = std::move(run);
    inputs_ = std::move(inputs);
    if (region_->is_registered) return Run();
    // A program may link its own copy of that protocol's messages, and protobuf allows only one.
    google::protobuf::Empty message;
    google::protobuf::UnknownFieldSet& fields =
        *google::protobuf::Empty::GetReflection()->MutableUnknownFields(&message);
    fields.AddLengthDelimited(/*name*/ 1, region_->key);
    fields.AddLengthDelimited(/*key*/ 2, region_->key);
    fields.AddVarint(/*byte_size*/ 4, region_->size);
    Request request = MakeRequest(kRegisterRegion, message);
    request.follow_up = [self = shared_from_this()](const Reply& reply) {
      return self->AfterRegistering(reply.status);
    };
    return request;
  }

  absl::Status AddOutputs(const v1::RunPipelineResponse& response, ByName<Tensor>& outputs) const {
    const std::string_view memory(static_cast<const char*>(region_->memory), region_->size);
    for (const v1::SharedTensor& output : response.shared_outputs()) {
      ASSIGN_OR_RETURN(const DType dtype, wire::DecodeDType("dtype", output.dtype()));
      Shape shape(output.shape().begin(), output.shape().end());
      ASSIGN_OR_RETURN(const size_t count, CountElements(shape));
      if (output.offset() > memory.size() ||
          count > (memory.size() - output.offset()) / ElementBytes(dtype)) {
        return InvalidArgument("the output {} lies outside its region", Quoted(output.name()));
      }
      ASSIGN_OR_RETURN(
          outputs[output.name()],
          Tensor::FromBytes(dtype, std::move(shape),
                            memory.substr(output.offset(), count * ElementBytes(dtype)),
                            shared_from_this()));
    }
    if (const auto regions = regions_.lock()) regions->NoteOutputs(RegionBytesFor(outputs));
    return absl::OkStatus();
  }

 private:
  using Next = absl::StatusOr<std::optional<Request>>;

  Request Run() {
    // Retried only as a write would be, since a lost attempt could still be writing to the region.
    Request request = {{run_.method.path, Effect::kWrite}, run_.message};
    // Field by field, which is quicker than building a message for each input.
    wire::MessageWriter shared;
    shared.AddText(v1::SharedInputs::kRegionFieldNumber, region_->key);
    size_t offset = 0;
    for (const auto& [name, tensor] : inputs_) {
      if (tensor.dtype() == DType::kString) {
        request.message.AddTensorEntry(v1::RunPipelineRequest::kInputsFieldNumber, name, tensor);
        continue;
      }
      shared.AddMessage(v1::SharedInputs::kInputsFieldNumber,
                        wire::DescribeShared(name, tensor, offset));
      const std::string_view bytes = tensor.bytes();
      bytes.copy(static_cast<char*>(region_->memory) + offset, bytes.size());
      offset += RoundUp(bytes.size(), kSharedAlignment);
    }
    shared.AddNumber(v1::SharedInputs::kOutputsOffsetFieldNumber, offset);
    request.message.AddMessage(v1::RunPipelineRequest::kSharedFieldNumber, std::move(shared));
    request.loan = shared_from_this();
    request.follow_up = [self = shared_from_this()](const Reply& reply) {
      return self->AfterRunning(reply);
    };
    return request;
  }

  Next AfterRegistering(const absl::Status& status) {
    if (const auto regions = regions_.lock(); regions && absl::IsResourceExhausted(status))
      regions->NoteFull(MessageOf(status));
    if (absl::IsResourceExhausted(status) || absl::IsUnavailable(status)) return BySocket();
    RETURN_IF_ERROR(WithContext("shared_memory", status));
    shm_unlink(region_->key.c_str());
    region_->is_registered = true;
    return std::optional(Run());
  }

  Next AfterRunning(const Reply& reply) {
    const absl::Status& status = reply.status;
    if (ReasonOf(status) == Reason::kRegionAbsent) {
      if (const auto regions = regions_.lock()) regions->NoteLost();
      return BySocket();
    }
    // After these statuses the server is sure to have finished with the region.
    is_reusable_ = status.ok() || absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
                   absl::IsFailedPrecondition(status) || ReasonOf(status) == Reason::kOverloaded;
    if (absl::IsUnavailable(status) && !is_reusable_) return BySocket();
    // The result may be kept for a long time, so release what only the request needed.
    inputs_.clear();
    const Request run = std::move(run_);
    return run.follow_up ? run.follow_up(reply) : Next(std::optional<Request>());
  }

  Next BySocket() {
    ASSIGN_OR_RETURN(Request request, WithInputs(std::move(run_), inputs_, nullptr));
    return std::optional(std::move(request));
  }

  // A result that outlives its client keeps only its own region.
  const std::weak_ptr<SharedRegions> regions_;
  const uint64_t forks_ = CountForks();
  std::unique_ptr<Region> region_;
  Request run_ = {};
  ByName<Tensor> inputs_;
  bool is_reusable_ = false;
};

std::shared_ptr<SharedRegions> MakeSharedRegions(std::string prefix) {
  return std::make_shared<SharedRegions>(std::move(prefix));
}

std::string TakeShortage(SharedRegions& regions) { return regions.TakeShortage(); }

absl::StatusOr<Request> WithInputs(Request run, const ByName<Tensor>& inputs,
                                   const std::shared_ptr<SharedRegions>& regions) {
  if (regions != nullptr) {
    ASSIGN_OR_RETURN(std::unique_ptr<Region> region, regions->Take(RegionBytesFor(inputs)));
    if (region != nullptr) {
      return std::make_shared<RegionLoan>(regions, std::move(region))
          ->Begin(std::move(run), inputs);
    }
  }
  for (const auto& [name, tensor] : inputs) {
    run.message.AddTensorEntry(v1::RunPipelineRequest::kInputsFieldNumber, name, tensor);
  }
  return run;
}

absl::Status AddSharedOutputs(const Reply& reply, const v1::RunPipelineResponse& response,
                              ByName<Tensor>& outputs) {
  return reply.loan ? reply.loan->AddOutputs(response, outputs) : absl::OkStatus();
}

}  // namespace tensorops::client_internal
