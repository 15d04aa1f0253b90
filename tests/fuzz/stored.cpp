// What MaskL reads back from disk: cache entries and bundles. The input's first byte chooses one of them, and whether
// the rest gets a valid checksum, without which no parser would be reached.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "api/bundle/format.hpp"
#include "fuzz.hpp"
#include "maskl/experimental.hpp"
#include "runtime/cache/disk.hpp"
#include "runtime/cache/hash.hpp"

namespace maskl::test {
namespace {

namespace fs = std::filesystem;

class Folder {
 public:
  Folder() { require(::mkdtemp(path_.data()) != nullptr, "a temporary folder can be made"); }
  ~Folder() { fs::remove_all(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_ = fs::temp_directory_path() / "maskl-fuzz-XXXXXX";
};

/// The input's first line is written over a whole entry that holds the rest, at a place that its first byte gives.
void check_entry(std::string_view input, bool is_raw) {
  static const Folder folder;
  const cache::Disk disk(folder.path(), 1 << 20);
  const std::string key = cache::digest_of("key");
  const std::string path = folder.path() + "/" + key + ".maskl";
  const std::size_t place = take_choice(input);
  const std::string_view damage = input.substr(0, input.find('\n'));
  const std::string contents(input.substr(damage.size()));

  disk.write(key, contents);
  require(disk.read(key) == contents, "an entry reads back");
  std::string whole(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(whole.data(), std::ssize(whole));

  std::string damaged = whole;
  const std::size_t at = place % (whole.size() + 1);
  damaged.replace(at, is_raw ? std::string::npos : damage.size(), damage);
  std::ofstream(path, std::ios::binary) << damaged;
  require(disk.read(key) == (damaged == whole ? std::optional(contents) : std::nullopt), "a damaged entry is a miss");
}

void check_bundle(const std::string& bytes) {
  api::BundleContents contents = api::read_bundle(bytes);
  const std::string written = api::write_bundle(contents);
  require(api::write_bundle(api::read_bundle(written)) == written, "a bundle keeps its contents when written again");

  // A process keeps every image that it has loaded, and only a GPU's driver looks into them.
  contents.images_by_tag.clear();
  const Bundle bundle = load_bundle(api::write_bundle(contents));
  for (const Signature& signature : bundle.signatures) {
    const std::string source = experimental::emit(
        bundle.attention, {.signature = signature, .kernel = signature.backward ? "backward" : "plan"});
    require(!source.empty(), "a bundle's signature leads to source");
  }
}

}  // namespace
}  // namespace maskl::test

void fuzz(std::string_view input) {
  using namespace maskl;
  const unsigned choice = take_choice(input);
  const bool is_raw = choice % 2 == 1;
  if (choice % 4 < 2) return test::check_entry(input, is_raw);
  try {
    const std::string body(input);
    test::check_bundle(is_raw ? body : "maskl-bundle 1 " + cache::digest_of(body) + "\n" + body);
  } catch (const Error& error) {
    require(error.code() != ErrorCode::internal, error.what());
  }
}
