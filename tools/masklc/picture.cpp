#include "picture.hpp"

#include <zlib.h>

#include <array>
#include <cmath>
#include <string_view>

#include "failure.hpp"

namespace masklc {
namespace {

/// One of `count` shades. The first and last are for none and all, so that a single kept pair still shows.
int shade_of(float share, int count) {
  if (share <= 0) return 0;
  return share >= 1 ? count - 1 : 1 + static_cast<int>(share * static_cast<float>(count - 2));
}

std::string big_endian(std::uint64_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

const Bytef* zlib_bytes(const std::string& bytes) { return reinterpret_cast<const Bytef*>(bytes.data()); }

std::string png_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body + big_endian(crc32_z(0, zlib_bytes(body), body.size()));
}

std::string deflated(const std::string& bytes) {
  uLongf size = compressBound(bytes.size());
  std::string packed(size, '\0');
  if (compress(reinterpret_cast<Bytef*>(packed.data()), &size, zlib_bytes(bytes), bytes.size()) != Z_OK) {
    fail("not enough memory to compress the picture");
  }
  packed.resize(size);
  return packed;
}

/// Pale grey for masked pairs, then a clear step to light blue, which deepens as more are kept.
std::string palette(int shades) {
  constexpr std::array<double, 3> faintest{140, 180, 225}, deepest{20, 60, 130};
  std::string colours(3, static_cast<char>(242));
  for (int shade = 1; shade < shades; ++shade) {
    for (std::size_t channel = 0; channel < 3; ++channel) {
      const double level = std::lerp(faintest[channel], deepest[channel], (shade - 1.0) / (shades - 2));
      colours += static_cast<char>(std::lround(level));
    }
  }
  return colours;
}

}  // namespace

std::string as_text(const Picture& picture) {
  constexpr std::array<std::string_view, 5> shades{"·", "░", "▒", "▓", "█"};
  std::string text;
  std::int64_t drawn = 0;
  for (const float share : picture.shares) {
    text += shades[shade_of(share, shades.size())];
    if (++drawn % picture.size.columns == 0) text += '\n';
  }
  return text;
}

std::string as_png(const Picture& picture) {
  constexpr int shades = 32;
  std::string lines;
  std::int64_t drawn = 0;
  for (const float share : picture.shares) {
    if (drawn++ % picture.size.columns == 0) lines += '\0';  // each line names its filter: none
    lines += static_cast<char>(shade_of(share, shades));
  }
  const std::string eight_bit_palette{8, 3, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" +
         png_chunk("IHDR", big_endian(picture.size.columns) + big_endian(picture.size.rows) + eight_bit_palette) +
         png_chunk("PLTE", palette(shades)) + png_chunk("IDAT", deflated(lines)) + png_chunk("IEND", "");
}

}  // namespace masklc
