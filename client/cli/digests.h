#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <openssl/evp.h>

#include <memory>
#include <string>
#include <string_view>

#include "client/io/file.h"

// The digests by which bundles and backups know their files: "sha256:" and the hash in hexadecimal.
namespace tensorops::cli {

class Digester {
 public:
  static absl::StatusOr<Digester> Create();

  void Add(std::string_view bytes) { EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size()); }
  // May be called only once.
  std::string Finish();

 private:
  Digester() = default;

  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

absl::StatusOr<std::string> DigestOf(std::string_view bytes);

// Opens a file for reading. Its last read fails with `mismatch` unless the file has `digest`.
absl::StatusOr<Input> OpenVerifying(const std::string& path, const std::string& digest,
                                    const absl::Status& mismatch);

// Reads the input to its end and discards it, which checks a file that was opened with a digest.
absl::Status ReadToEnd(
    Input& input, absl::FunctionRef<void()> on_progress = [] {});

}  // namespace tensorops::cli
