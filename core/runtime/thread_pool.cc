#include "core/runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <utility>

namespace tensorops {
namespace {

thread_local bool in_background = false;

// Longer than the serial steps between a model's loops.
constexpr std::chrono::microseconds kLongestWaitForGuest(300);

// A yield can cost a thread the rest of its share, so one of normal priority does so only this
// often.
constexpr std::chrono::microseconds kTimeBetweenYields(250);

// Ten steps of niceness leave the thread about a tenth of a contended core. The short time slice,
// which kernels before 6.12 ignore, lets a thread that wakes take the core at once. If a sandbox
// forbids this, the thread merely keeps its normal priority.
void MoveToBackground() {
  // The kernel's sched_attr, for which glibc has neither a type nor a function.
  struct {
    uint32_t size = sizeof(*this);
    uint32_t policy = SCHED_BATCH;
    uint64_t flags = 0;
    int32_t niceness = getpriority(PRIO_PROCESS, 0) + 10;
    uint32_t priority = 0;
    uint64_t slice_nanoseconds = 100'000;
    uint64_t deadline = 0;
    uint64_t period = 0;
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
  in_background = true;
}

// Shared with helpers that may start after the loop has ended. Those find no piece left, and so
// never touch `piece`, which by then dangles.
class Loop {
 public:
  Loop(size_t first, size_t count, absl::FunctionRef<void(size_t)> piece, ptrdiff_t helpers)
      : count_(count), piece_(piece), next_(first), finished_(first), helpers_(helpers) {}

  // Each gives how many helpers have thereby stopped counting as busy.
  ptrdiff_t DismissOneHelper() { return helpers_-- > 0 ? 1 : 0; }
  ptrdiff_t DismissHelpers() { return std::max<ptrdiff_t>(helpers_.exchange(0), 0); }

  void RunPieces() {
    for (size_t i = next_++; i < count_; i = next_++) {
      piece_(i);
      if (++finished_ == count_) finished_.notify_one();
    }
  }

  // The last piece usually ends sooner than this thread could be put to sleep and woken.
  void AwaitPieces() const {
    const auto spin_until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (finished_ != count_ && std::chrono::steady_clock::now() < spin_until) {
      std::this_thread::yield();
    }
    for (size_t seen = finished_; seen != count_; seen = finished_) finished_.wait(seen);
  }

 private:
  const size_t count_;
  const absl::FunctionRef<void(size_t)> piece_;
  std::atomic<size_t> next_;
  std::atomic<size_t> finished_;
  std::atomic<ptrdiff_t> helpers_;
};

}  // namespace

ThreadPool::ThreadPool(const std::string& name, size_t threads, Priority priority)
    : spare_workers_(static_cast<ptrdiff_t>(threads)) {
  workers_.reserve(threads);
  for (size_t i = 0; i < threads; ++i) {
    workers_.emplace_back([this, name, priority] {
      pthread_setname_np(pthread_self(), name.c_str());
      if (priority == Priority::kBackground) MoveToBackground();
      Work();
    });
  }
}

ThreadPool::~ThreadPool() {
  {
    Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.WakeAll();
  for (std::thread& worker : workers_) worker.join();
}

ThreadPool::Guest::Guest(ThreadPool& pool) : pool_(pool) {
  --pool_.spare_workers_;
  ++pool_.guests_;
  // A processor wakes in about the time that a call takes to reach its first loop.
  if (pool_.threads() > 1) pool_.changed_.WakeOne();
}

ThreadPool::Guest::~Guest() {
  --pool_.guests_;
  ++pool_.spare_workers_;
}

void ThreadPool::Submit(std::function<void()> task) {
  --spare_workers_;
  Enqueue({std::move(task), /*takes_spare_worker=*/true});
}

void ThreadPool::Enqueue(Task task) {
  {
    Lock lock(mutex_);
    queue_.push_back(std::move(task));
    has_tasks_ = true;
    if (queue_.size() <= awake_workers_) return;
  }
  changed_.WakeOne();
}

void ThreadPool::ParallelFor(size_t count, absl::FunctionRef<void(size_t)> piece) {
  size_t first = 0;
  for (; first < count && (spare_workers_ <= 0 || first + 1 == count); ++first) piece(first);
  if (first == count) return;
  const ptrdiff_t helpers = static_cast<ptrdiff_t>(std::min(count - first, threads())) - 1;
  const auto loop = std::make_shared<Loop>(first, count, piece, helpers);
  spare_workers_ -= helpers;
  const auto help = [this, loop] {
    loop->RunPieces();
    spare_workers_ += loop->DismissOneHelper();
  };
  for (ptrdiff_t i = 0; i < helpers; ++i) Enqueue({help, /*takes_spare_worker=*/false});
  loop->RunPieces();
  loop->AwaitPieces();
  // A helper that has yet to wake must not keep the next loop from asking for one.
  spare_workers_ += loop->DismissHelpers();
}

void ThreadPool::GiveWay() {
  thread_local std::chrono::steady_clock::time_point next_turn;
  if (!in_background && std::chrono::steady_clock::now() < next_turn) return;
  std::this_thread::yield();
  next_turn = std::chrono::steady_clock::now() + kTimeBetweenYields;
}

std::optional<ThreadPool::Task> ThreadPool::AwaitTask() {
  Lock lock(mutex_);
  while (queue_.empty()) {
    if (guests_ != 0) StayAwakeForGuests();
    if (!queue_.empty()) break;
    if (stopping_) return std::nullopt;
    changed_.Wait(mutex_);
  }
  Task task = std::move(queue_.front());
  queue_.pop_front();
  has_tasks_ = !queue_.empty();
  return task;
}

void ThreadPool::StayAwakeForGuests() {
  ++awake_workers_;
  mutex_.unlock();
  const auto end = std::chrono::steady_clock::now() + kLongestWaitForGuest;
  while (guests_ != 0 && !has_tasks_ && std::chrono::steady_clock::now() < end) {
    std::this_thread::yield();
  }
  mutex_.lock();
  --awake_workers_;
}

void ThreadPool::Work() {
  while (const std::optional<Task> task = AwaitTask()) {
    task->run();
    if (task->takes_spare_worker) ++spare_workers_;
    if (in_background) GiveWay();
  }
}

}  // namespace tensorops
