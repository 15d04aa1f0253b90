// Reading and writing files, with errors that name the file and the cause.
#pragma once

#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace masklc {

struct FileCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

/// All of a file's bytes. "-" is standard input.
std::string read_file(const std::string& path);

class OutputFile {
 public:
  explicit OutputFile(std::string path);
  void write(const void* data, std::size_t bytes);
  void write(std::string_view bytes) { write(bytes.data(), bytes.size()); }
  /// Call this last: a full disk may show only now.
  void close();

 private:
  [[noreturn]] void refuse() const;

  std::string path_;
  std::unique_ptr<std::FILE, FileCloser> file_;
};

void write_file(const std::string& path, std::string_view bytes);

/// Text as editors and spreadsheets save it (a byte-order mark, any line ends, typographic spaces and minus signs), as
/// UTF-8 with plain spaces and newlines. `origin` names it in errors.
std::string plain_text(std::string_view bytes, std::string_view origin, const std::string& encoding = "UTF-8");

}  // namespace masklc
