#include <atomic>
#include <latch>

#include "core/runtime/context.h"
#include "core/runtime/machine.h"
#include "core/runtime/quota.h"
#include "core/runtime/thread_pool.h"
#include "tests/support/matchers.h"
#include "tests/support/temp_dir.h"

namespace tensorops {
namespace {

TEST(ThreadPool, RangesCoverEachItemOnce) {
  ThreadPool pool("test", 4);
  std::vector<int> visits(10'007);
  EXPECT_OK(OpContext(&pool).ForRanges(visits.size(), 13, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) ++visits[i];
  }));
  EXPECT_THAT(visits, ::testing::Each(1));
}

TEST(ThreadPool, PiecesRunAtTheSameTime) {
  ThreadPool pool("test", 3);
  std::latch all_started(3);
  std::atomic<int> passed = 0;
  pool.ParallelFor(3, [&](size_t) {
    all_started.arrive_and_wait();
    ++passed;
  });
  EXPECT_EQ(passed, 3);
}

TEST(ThreadPool, AGuestTakesAWorkersPlace) {
  ThreadPool pool("test", 2);
  const ThreadPool::Guest guest(pool);
  // With the guest and one helper at work, no worker is spare for a loop within theirs.
  std::latch both_started(2);
  std::latch both_finished(2);
  std::atomic<int> strayed = 0;
  pool.ParallelFor(2, [&](size_t) {
    both_started.arrive_and_wait();
    pool.ParallelFor(5, [&, thread = std::this_thread::get_id()](size_t) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (std::this_thread::get_id() != thread) ++strayed;
    });
    both_finished.arrive_and_wait();
  });
  EXPECT_EQ(strayed, 0);
}

TEST(ThreadPool, EachOfAGuestsLoopsGetsItsHelper) {
  ThreadPool pool("test", 2);
  const ThreadPool::Guest guest(pool);
  for (int i = 0; i < 200; ++i) {
    // This one is mostly over before its helper has begun.
    pool.ParallelFor(2, [](size_t) {});
    std::atomic<int> started = 0;
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    pool.ParallelFor(2, [&](size_t) {
      ++started;
      while (started != 2 && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
    });
    ASSERT_LT(std::chrono::steady_clock::now(), give_up);
  }
}

TEST(ThreadPool, TasksThatFillThePoolCanStillRunLoops) {
  std::atomic<int> pieces = 0;
  std::latch finished(50);
  ThreadPool pool("test", 2);
  for (int i = 0; i < 50; ++i) {
    pool.Submit([&] {
      pool.ParallelFor(10, [&](size_t) { ++pieces; });
      finished.count_down();
    });
  }
  finished.wait();
  EXPECT_EQ(pieces, 500);
}

TEST(Cancellation, SkipsTheRestOfRunningWork) {
  Cancellation cancellation;
  size_t ranges = 0;
  const auto cancel_at_third = [&](size_t, size_t) {
    if (++ranges == 3) cancellation.Cancel();
  };
  EXPECT_THAT(OpContext(nullptr, {}, &cancellation).ForRanges(100, 1, cancel_at_third),
              Fails(absl::StatusCode::kCancelled, ""));
  EXPECT_EQ(ranges, 3);
  cancellation.set_deadline(Cancellation::Clock::now());
  EXPECT_THAT(cancellation.Check(), Fails(absl::StatusCode::kDeadlineExceeded, ""));
}

TEST(Quota, RefusesPastItsLimitAndGetsEverythingBack) {
  Quota quota(10);
  {
    Reservation first(quota);
    Reservation second(quota);
    EXPECT_TRUE(first.TryGrow(7));
    EXPECT_FALSE(second.TryGrow(4));
    EXPECT_FALSE(second.TryGrow(SIZE_MAX));
    second.Resize(20);
    EXPECT_FALSE(first.TryGrow(1));
    EXPECT_EQ(quota.used(), 27);
  }
  EXPECT_EQ(quota.used(), 0);
}

class MachineTest : public ::testing::Test {
 protected:
  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ / path).parent_path());
    WriteFile(root_ / path, text);
  }
  size_t Cpus() const { return CpuQuota(root_.path()).value_or(0); }

  TempDir root_;
};

TEST_F(MachineTest, CgroupV2TakesTheTightestAncestor) {
  Write("proc/self/cgroup", "0::/pod/app\n");
  Write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  EXPECT_EQ(Cpus(), 0);
  Write("sys/fs/cgroup/cpu.max", "6400000 100000\n");
  Write("sys/fs/cgroup/pod/cpu.max", "200000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "1000000\n");
  EXPECT_EQ(Cpus(), 2);
  EXPECT_EQ(UsableMemoryBytes(root_.path()), 1'000'000);
}

TEST_F(MachineTest, CgroupV1RoundsAFractionUp) {
  Write("proc/self/cgroup", "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(Cpus(), 0);
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(Cpus(), 1);
  EXPECT_EQ(UsableCpus(root_.path()), 1);
  EXPECT_EQ(UsableMemoryBytes(root_.path()), 4096);
}

}  // namespace
}  // namespace tensorops
