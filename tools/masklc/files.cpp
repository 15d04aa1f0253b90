#include "files.hpp"

#include <array>
#include <cerrno>
#include <cstring>
#include <optional>

#include "failure.hpp"

namespace masklc {
namespace {

std::optional<std::u32string> from_utf8(std::string_view bytes) {
  std::u32string points;
  for (std::size_t at = 0; at < bytes.size();) {
    const auto lead = static_cast<unsigned char>(bytes[at++]);
    const int following = lead < 0x80 ? 0 : lead < 0xc2 || lead > 0xf4 ? -1 : lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    if (following < 0) return std::nullopt;
    char32_t point = following == 0 ? lead : lead & (0x3f >> following);
    for (int count = 0; count < following; ++count) {
      if (at == bytes.size() || (bytes[at] & 0xc0) != 0x80) return std::nullopt;
      point = point << 6 | (bytes[at++] & 0x3f);
    }
    points += point;
  }
  return points;
}

/// Units of one or two bytes. Surrogate pairs matter only in comments and headers, so they are not joined.
std::u32string from_units(std::string_view bytes, std::size_t width, bool big_endian) {
  std::u32string points;
  for (std::size_t at = 0; at + width <= bytes.size(); at += width) {
    char32_t point = 0;
    for (std::size_t byte = 0; byte < width; ++byte) {
      point = point << 8 | static_cast<unsigned char>(bytes[at + (big_endian ? byte : width - 1 - byte)]);
    }
    points += point >= 0xd800 && point < 0xe000 ? U'\ufffd' : point;
  }
  return points;
}

std::u32string decode(std::string_view bytes) {
  if (bytes.size() >= 2 && bytes.size() % 2 == 0) {
    if (bytes.starts_with("\xff\xfe") || (bytes[0] != 0 && bytes[1] == 0)) return from_units(bytes, 2, false);
    if (bytes.starts_with("\xfe\xff") || (bytes[0] == 0 && bytes[1] != 0)) return from_units(bytes, 2, true);
  }
  if (auto points = from_utf8(bytes)) return std::move(*points);
  return from_units(bytes, 1, true);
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

std::string plain_text(std::string_view bytes, std::string_view origin) {
  if (bytes.starts_with("PK\3\4")) {
    fail("{} is a zip archive (.npz, .pt or .xlsx); save one array with numpy.save, or as CSV", origin);
  }
  std::string text;
  char32_t previous = 0;
  for (const char32_t point : decode(bytes)) {
    if (point < '\t') fail("{} is not a text file", origin);
    if (!is_invisible(point) && !(point == '\n' && previous == '\r')) append_utf8(text, plain_form(point));
    previous = point;
  }
  return text;
}

}  // namespace masklc
