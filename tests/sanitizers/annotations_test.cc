// The annotations and suppressions must silence what gRPC orders, and nothing else.

#include <gmock/gmock.h>
#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>
#include <sanitizer/common_interface_defs.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

namespace {

// One thread writes a value before or after it sets an alarm, and another reads the value when the
// alarm's tag arrives. The process exits with ThreadSanitizer's status.
void PassThroughAQueue(bool write_first) {
  __sanitizer_set_report_path("stderr");
  {
    grpc::CompletionQueue queue;
    grpc::Alarm alarm;
    int value = 0;
    // Relaxed, so that it fixes the order of events without synchronising them.
    std::atomic<bool> written = false;
    std::thread writer([&] {
      if (write_first) value = 1;
      alarm.Set(&queue, std::chrono::system_clock::now(), &alarm);
      if (!write_first) value = 1;
      written.store(true, std::memory_order_relaxed);
    });
    while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
    void* tag = nullptr;
    if (bool ok = false; !queue.Next(&tag, &ok) || value != 1) std::abort();
    writer.join();
  }
  _exit(0);
}

TEST(AnnotationsDeathTest, AWriteBeforeAnOperationStartsIsNoRace) {
  EXPECT_EXIT(PassThroughAQueue(/*write_first=*/true), testing::ExitedWithCode(0), "");
}

TEST(AnnotationsDeathTest, AWriteAfterAnOperationStartsIsReported) {
  EXPECT_DEATH(PassThroughAQueue(/*write_first=*/false), "ThreadSanitizer: data race");
}

}  // namespace
