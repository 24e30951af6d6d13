#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tensorops/client.h"
#include "tests/bench/wire/measure.h"

namespace tensorops::bench {

// Bucketizes 64 floats by 10 boundaries. The very same client calls the echo server: the request's
// input and the reply's output are both field 1, so an echo reads as a reply that holds the input.
class BucketizeCaller final : public Caller {
 public:
  enum class Expect { kBuckets, kEcho };

  BucketizeCaller(const std::string& address, Expect expect)
      : client_(Must(Client::Create({.addresses = {address}}))), expect_(expect) {}

  void DrawRequest(load::Random& random) override {
    float values[64];
    for (float& value : values) value = std::uniform_real_distribution<float>(0, 11)(random);
    input_ = Tensor::Vector<float>(values);
  }

  void Call() override { output_ = Must(client_.Bucketize(input_, boundaries_)); }

  bool AnswerIsRight() const override {
    if (expect_ == Expect::kEcho) return output_ == input_;
    std::vector<int32_t> buckets;
    for (const float value : input_.values<float>()) {
      const auto above = std::upper_bound(boundaries_.begin(), boundaries_.end(), value);
      buckets.push_back(static_cast<int32_t>(above - boundaries_.begin()));
    }
    return output_ == Tensor::Vector<int32_t>(buckets);
  }

 private:
  const Client client_;
  const Expect expect_;
  const std::vector<float> boundaries_ = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  Tensor input_;
  Tensor output_;
};

}  // namespace tensorops::bench
