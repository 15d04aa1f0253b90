#include "files.hpp"

#include <iconv.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "failure.hpp"

namespace masklc {
namespace {

std::u32string decode(std::string bytes, const std::string& encoding, std::string_view origin) {
  iconv_t converter = iconv_open("WCHAR_T", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail<UsageError>("--encoding takes a name that 'iconv -l' lists, such as utf-16 or latin1, not '{}'", encoding);
  }
  std::u32string points(bytes.size(), 0);
  char* from = bytes.data();
  char* to = reinterpret_cast<char*>(points.data());
  std::size_t unread = bytes.size(), room = points.size() * sizeof(char32_t);
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  points.resize(points.size() - room / sizeof(char32_t));
  if (unread != 0 || points.find(U'\0') != std::u32string::npos) {
    fail("{} is not a text file in {}; save it so, or name its encoding, as in --encoding utf-16 or --encoding latin1",
         origin, encoding);
  }
  return points;
}

void append_utf8(std::string& text, char32_t point) {
  const int following = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  text += static_cast<char>(following == 0 ? point : (0xff80U >> following) | point >> (6 * following));
  for (int rest = following - 1; rest >= 0; --rest) text += static_cast<char>(0x80 | (point >> (6 * rest) & 0x3f));
}

bool is_invisible(char32_t point) {
  return point == 0xfeff || point == 0x2060 || (point >= 0x200b && point <= 0x200f) || point == 0x1a;
}

char32_t plain_form(char32_t point) {
  if (point == 0xa0 || (point >= 0x2000 && point <= 0x200a) || point == 0x202f || point == 0x3000) return ' ';
  if (point == '\r' || point == '\f' || point == 0x2028 || point == 0x2029) return '\n';
  if (point >= 0xff01 && point <= 0xff5e) return point - 0xfee0;  // full-width forms of ASCII
  return point == 0x2212 ? '-' : point;
}

}  // namespace

std::string read_file(const std::string& path) {
  const std::unique_ptr<std::FILE, FileCloser> opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  std::string bytes;
  std::array<char, 1 << 16> piece{};
  while (file != nullptr && std::feof(file) == 0 && std::ferror(file) == 0) {
    bytes.append(piece.data(), std::fread(piece.data(), 1, piece.size(), file));
  }
  if (file == nullptr || std::ferror(file) != 0) fail("cannot read {}: {}", path, std::strerror(errno));
  return bytes;
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wb")) {
  if (!file_) refuse();
}

void OutputFile::write(const void* data, std::size_t bytes) {
  if (bytes > 0 && std::fwrite(data, 1, bytes, file_.get()) != bytes) refuse();
}

void OutputFile::close() {
  if (std::fclose(file_.release()) != 0) refuse();
}

void OutputFile::refuse() const { fail("cannot write {}: {}", path_, std::strerror(errno)); }

void write_file(const std::string& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.close();
}

std::string plain_text(std::string_view bytes, std::string_view origin, const std::string& encoding) {
  if (bytes.starts_with("PK\3\4")) {
    fail("{} is a zip archive (.npz, .pt or .xlsx); save one array with numpy.save, or as CSV", origin);
  }
  std::string text;
  char32_t previous = 0;
  for (const char32_t point : decode(std::string(bytes), encoding, origin)) {
    if (point < '\t') fail("{} is not a text file", origin);
    if (!is_invisible(point) && !(point == '\n' && previous == '\r')) append_utf8(text, plain_form(point));
    previous = point;
  }
  return text;
}

}  // namespace masklc
