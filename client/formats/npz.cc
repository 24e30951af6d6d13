// NumPy's .npz files: a zip archive of .npy files, read through libzip.

#include <zip.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <mutex>

#include "client/formats/arrays.h"
#include "client/formats/files.h"
#include "client/formats/foreign.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// An input as libzip's source. Open members share it, so it lasts as long as any of their readers.
class ZipFile {
 public:
  explicit ZipFile(const Input& input) : input_(input.Slice(0, *input.size())) {
    zip_error_init(&error_);
  }
  ZipFile(const ZipFile&) = delete;
  ~ZipFile() {
    if (zip_ != nullptr) zip_discard(zip_);
    zip_error_fini(&error_);
  }

  absl::Status Open() {
    zip_source_t* const source = zip_source_function_create(Serve, this, &error_);
    if (source != nullptr) zip_ = zip_open_from_source(source, ZIP_RDONLY, &error_);
    if (zip_ != nullptr) return absl::OkStatus();
    zip_source_free(source);
    return InvalidArgument("it is not a whole zip archive, as a .npz file is ({})",
                           zip_error_strerror(&error_));
  }

  zip_t* zip() const { return zip_; }
  const Input& input() const { return input_; }
  // Held for every call into libzip once a member is being read ahead.
  std::unique_lock<std::recursive_mutex> Lock() { return std::unique_lock(mutex_); }

 private:
  static zip_int64_t Serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    ZipFile& file = *static_cast<ZipFile*>(self);
    const uint64_t length = *file.input_.size();
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ:
        size = std::min(size, length - file.offset_);
        if (!file.input_.ReadAt(file.offset_, {static_cast<char*>(data), size}).ok()) {
          zip_error_set(&file.error_, ZIP_ER_READ, errno);
          return -1;
        }
        file.offset_ += size;
        return static_cast<zip_int64_t>(size);
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t offset =
            zip_source_seek_compute_offset(file.offset_, length, data, size, &file.error_);
        if (offset < 0) return -1;
        file.offset_ = static_cast<uint64_t>(offset);
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return static_cast<zip_int64_t>(file.offset_);
      case ZIP_SOURCE_STAT: {
        zip_stat_t& status = *static_cast<zip_stat_t*>(data);
        zip_stat_init(&status);
        status.valid = ZIP_STAT_SIZE;
        status.size = length;
        return sizeof status;
      }
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&file.error_, data, size);
      default:
        return 0;
    }
  }

  const Input input_;
  uint64_t offset_ = 0;
  zip_error_t error_ = {};
  zip_t* zip_ = nullptr;
  std::recursive_mutex mutex_;
};

// Unpacks the next block on another thread while the caller sends this one.
class ReadAhead {
 public:
  explicit ReadAhead(Input::Source source) : source_(std::move(source)) {}

  absl::StatusOr<size_t> Fill(std::span<char> bytes) {
    if (rest_.empty()) {
      ASSIGN_OR_RETURN(const size_t count, coming_.valid() ? coming_.get() : source_(next_));
      std::swap(block_, next_);
      rest_ = {block_.data(), count};
      if (count != 0) coming_ = std::async(std::launch::async, [this] { return source_(next_); });
    }
    const size_t count = rest_.copy(bytes.data(), bytes.size());
    rest_.remove_prefix(count);
    return count;
  }

 private:
  const Input::Source source_;
  std::vector<char> block_ = std::vector<char>(4 * kBatchBytes);
  std::vector<char> next_ = block_;
  std::string_view rest_;
  // Last, so that its thread ends before the rest is destroyed.
  std::future<absl::StatusOr<size_t>> coming_;
};

class NpzArchive final : public Archive {
 public:
  explicit NpzArchive(const Input& input) : file_(std::make_shared<ZipFile>(input)) {}

  absl::Status List() {
    // Every member is opened for its header, and a small archive can list any number of them.
    constexpr zip_int64_t kMostMembers = 10'000;
    RETURN_IF_ERROR(file_->Open());
    const zip_int64_t count = zip_get_num_entries(file_->zip(), 0);
    if (count > kMostMembers) return InvalidArgument("it has over {} members", kMostMembers);
    for (zip_uint64_t index = 0; index < static_cast<zip_uint64_t>(count); ++index) {
      const char* const stored_name = zip_get_name(file_->zip(), index, 0);
      const std::string_view name = stored_name != nullptr ? stored_name : "";
      if (name.ends_with("data.pkl")) return Foreign("a PyTorch pickle", kPickleAdvice);
      if (name.starts_with("xl/") || name == "content.xml") {
        return Foreign("a spreadsheet, such as Excel's", "save the sheet as CSV in UTF-8");
      }
      if (name == "model.weights.h5") return Foreign("a Keras model", kArrayAdvice);
      constexpr std::string_view kSuffix = ".npy";
      if (!name.ends_with(kSuffix) || name.starts_with("__MACOSX/")) continue;
      indices_.push_back(index);
      members_.push_back(
          {std::string(name.substr(0, name.size() - kSuffix.size())), ReadSpec(index)});
    }
    if (members_.empty()) return Foreign("a zip archive without NumPy arrays", "unpack it first");
    return absl::OkStatus();
  }

  const std::vector<Member>& members() const override { return members_; }

  StatusOrPtr<TensorReader> Open(size_t member) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<Input> input, OpenMember(indices_[member], true));
    ASSIGN_OR_RETURN(ArrayLayout layout, ReadNpyHeader(*input));
    return MakeArrayReader(input, std::move(layout));
  }

 private:
  absl::StatusOr<TensorSpec> ReadSpec(zip_uint64_t index) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Input> input, OpenMember(index, false));
    ASSIGN_OR_RETURN(const ArrayLayout layout, ReadNpyHeader(*input));
    return TensorSpec{layout.dtype, layout.shape};
  }

  // libzip checks the member's CRC when its end is read.
  absl::StatusOr<std::shared_ptr<Input>> OpenMember(zip_uint64_t index, bool is_read_whole) {
    const auto lock = file_->Lock();
    zip_stat_t status;
    zip_file_t* const opened = zip_stat_index(file_->zip(), index, 0, &status) == 0
                                   ? zip_fopen_index(file_->zip(), index, 0)
                                   : nullptr;
    if (opened == nullptr)
      return InvalidArgument("it cannot be unpacked: {}", zip_strerror(file_->zip()));
    const std::shared_ptr<zip_file_t> member(opened, [file = file_](zip_file_t* each) {
      const auto closing = file->Lock();
      zip_fclose(each);
    });
    RETURN_IF_ERROR(
        CheckUnpackedSize(std::min(status.comp_size, *file_->input().size()), status.size));
    Input::Source unpack = [member, file = file_](std::span<char> bytes) -> absl::StatusOr<size_t> {
      const auto reading = file->Lock();
      const zip_int64_t count = zip_fread(member.get(), bytes.data(), bytes.size());
      if (count >= 0) return static_cast<size_t>(count);
      return InvalidArgument("it is damaged: {}", zip_file_strerror(member.get()));
    };
    if (is_read_whole && status.comp_method != ZIP_CM_STORE && status.size > kBatchBytes) {
      unpack = std::bind_front(&ReadAhead::Fill, std::make_shared<ReadAhead>(std::move(unpack)));
    }
    return std::make_shared<Input>(file_->input().Part(unpack, status.size));
  }

  const std::shared_ptr<ZipFile> file_;
  std::vector<Member> members_;
  std::vector<zip_uint64_t> indices_;
};

StatusOrPtr<Archive> OpenNpz(Input& input) {
  RETURN_IF_ERROR(CheckSeekable(input, "a zip archive"));
  auto archive = std::make_unique<NpzArchive>(input);
  RETURN_IF_ERROR(archive->List());
  return {std::move(archive)};
}

bool StartsAsZip(const Sample& sample) {
  return sample.bytes.starts_with("PK\3\4") || sample.bytes.starts_with("PK\5\6");
}

}  // namespace

const Format kNpz = {.name = "npz",
                     .is_binary = true,
                     .has_columns = true,
                     .recognises = StartsAsZip,
                     .open_archive = OpenNpz};

}  // namespace tensorops::cli
