#include "client/cli/digests.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {

absl::StatusOr<Digester> Digester::Create() {
  Digester digester;
  if (digester.hash_ && EVP_DigestInit(digester.hash_.get(), EVP_sha256()) == 1) return digester;
  return absl::InternalError("OpenSSL offers no SHA-256");
}

std::string Digester::Finish() {
  std::array<unsigned char, 32> sum = {};
  EVP_DigestFinal_ex(hash_.get(), sum.data(), nullptr);
  return fmt::format("sha256:{:02x}", fmt::join(sum, ""));
}

absl::StatusOr<std::string> DigestOf(std::string_view bytes) {
  ASSIGN_OR_RETURN(Digester digester, Digester::Create());
  digester.Add(bytes);
  return digester.Finish();
}

absl::StatusOr<Input> OpenVerifying(const std::string& path, const std::string& digest,
                                    const absl::Status& mismatch) {
  ASSIGN_OR_RETURN(Input opened, Input::Open(path));
  ASSIGN_OR_RETURN(Digester started, Digester::Create());
  const auto file = std::make_shared<Input>(std::move(opened));
  const auto digester = std::make_shared<Digester>(std::move(started));
  const auto read = [file, digester, digest, mismatch, matches = std::optional<bool>()](
                        std::span<char> buffer) mutable -> absl::StatusOr<size_t> {
    ASSIGN_OR_RETURN(const std::string_view bytes, file->Read(std::min(buffer.size(), kMiB)));
    if (!bytes.empty()) {
      digester->Add(bytes);
      return bytes.copy(buffer.data(), buffer.size());
    }
    if (!matches) matches = digester->Finish() == digest;
    if (!*matches) return mismatch;
    return 0;
  };
  return file->Part(read, std::nullopt);
}

absl::Status ReadToEnd(Input& input, absl::FunctionRef<void()> on_progress) {
  while (true) {
    ASSIGN_OR_RETURN(const std::string_view bytes, input.Read(kMiB));
    if (bytes.empty()) return absl::OkStatus();
    on_progress();
  }
}

}  // namespace tensorops::cli
