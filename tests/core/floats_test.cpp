#include "core/floats.hpp"

#include <cmath>

#include "support/catch.hpp"

namespace maskl::test {
namespace {

/// A finite value of a binary format, from its definition.
double decoded(unsigned magnitude, int fraction_bits, int bias) {
  const unsigned exponent = magnitude >> fraction_bits;
  const double fraction = std::ldexp(magnitude % (1U << fraction_bits), -fraction_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, static_cast<int>(exponent) - bias);
}

/// The first encoding that does not widen exactly, or whose neighbourhood does not narrow to the nearest even value.
unsigned first_fault(unsigned infinity, int fraction_bits, int bias, float (*widen)(std::uint16_t),
                     std::uint16_t (*narrow)(float)) {
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const double value = decoded(bits, fraction_bits, bias);
    const auto tie = static_cast<float>((value + decoded(bits + 1, fraction_bits, bias)) / 2);
    const bool widens = widen(bits) == value && widen(bits | 0x8000) == -value;
    const bool narrows = narrow(static_cast<float>(-value)) == (bits | 0x8000) && narrow(tie) == bits + bits % 2 &&
                         narrow(std::nextafter(tie, 0.0F)) == bits && narrow(std::nextafter(tie, INFINITY)) == bits + 1;
    if (!widens || !narrows) return bits;
  }
  const bool keeps_specials = widen(narrow(INFINITY)) == INFINITY && std::isnan(widen(narrow(NAN)));
  return keeps_specials ? infinity : 0;
}

}  // namespace

TEST_CASE("every f16 and bf16 widens exactly, and narrowing rounds to nearest even", "[floats]") {
  CHECK(first_fault(0x7c00, 10, 15, float_from_f16, f16_from_float) == 0x7c00);
  CHECK(first_fault(0x7f80, 7, 127, float_from_bf16, bf16_from_float) == 0x7f80);
}

TEST_CASE("8-bit floats narrow to the nearest, ties to even, and never saturate", "[floats]") {
  const auto check = [](auto widen, auto narrow, int largest) {
    for (int bits = 0; bits < largest; ++bits) {
      const float middle = (widen(bits) + widen(bits + 1)) / 2;
      CHECK(narrow(-widen(bits)) == (bits | 0x80));
      CHECK(narrow(std::nextafter(middle, 0.0F)) == bits);
      CHECK(narrow(middle) == bits + bits % 2);
      CHECK(narrow(std::nextafter(middle, 2 * middle)) == bits + 1);
    }
    CHECK(std::isnan(widen(narrow(NAN))));
    CHECK(!std::isfinite(widen(narrow(2 * widen(largest)))));
  };
  check(float_from_e4m3, e4m3_from_float, 0x7e);
  check(float_from_e5m2, e5m2_from_float, 0x7b);
  CHECK(float_from_e5m2(0x7b) == 57344);
}

TEST_CASE("every e4m3 widens exactly, and its largest encoding is NaN", "[floats]") {
  for (std::uint8_t bits = 0; bits < 0x7f; ++bits) CHECK(float_from_e4m3(bits | 0x80) == -decoded(bits, 3, 7));
  CHECK(float_from_e4m3(0x7e) == 448);
  CHECK(std::isnan(float_from_e4m3(0x7f)));
}

}  // namespace maskl::test
