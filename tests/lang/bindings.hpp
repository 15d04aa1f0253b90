// The parameters that the tables of examples use.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "support/written.hpp"

namespace maskl::test {

/// Those that the source names.
inline Params bindings_for(const Source& source) {
  static constexpr std::array<std::int32_t, 6> doc{0, 0, 1, 1, 1, 2};
  static constexpr std::array<std::int64_t, 4> offsets{0, 2, 5, 6};
  static constexpr std::array<std::int8_t, 8> tok{7, 2, 7, 7, 2, -1, 2, 9};
  static constexpr std::array<std::uint8_t, 4> valid{0, 1, 255, 0};
  static constexpr std::array<double, 3> slope{0.5, 0.1, 16777216};
  static constexpr std::array<double, 2> seconds{1.7e9 + 0.5, 1.7e9 + 10.25};
  static constexpr std::array<std::int64_t, 1> stamp{1'700'000'003};
  static constexpr std::array<float, 1> tenth{0.1F};
  static constexpr std::array<std::uint16_t, 3> fill{0, 0xCE6E, 0xC61C};  // 0, -1e9 and -10000 in bf16
  const Params all{
      {"seconds", Tensor::view(seconds.data(), DType::f64, {}, {2})},
      {"stamp", Tensor::view(stamp.data(), DType::i64, {}, {1})},
      {"tenth", Tensor::view(tenth.data(), DType::f32, {}, {1})},
      {"fill", Tensor::view(fill.data(), DType::bf16, {}, {3})},
      {"epoch", 1.7e9 + 0.5},
      {"doc", Tensor::view(doc.data(), DType::i32, {}, {6})},
      {"offsets", Tensor::view(offsets.data(), DType::i64, {}, {4})},
      {"tok", Tensor::view(tok.data(), DType::i8, {}, {2, 4})},
      {"valid", Tensor::view(valid.data(), DType::boolean, {}, {4})},
      {"slope", Tensor::view(slope.data(), DType::f64, {}, {3})},
      {"n", 3},
      {"zero", 0},
      {"flag", true},
      {"half", 0.5F},
      {"nan", std::numeric_limits<float>::quiet_NaN()},
  };
  const lang::Lowered inspected = lang::Parsed(source).lower({}, lang::Purpose::Inspect);
  Params named;
  for (const Parameter& parameter : inspected.program.graph.parameters()) {
    if (const auto found = std::ranges::find(all, parameter.type.name, &Param::name); found != all.end()) {
      named.push_back(*found);
    }
  }
  return named;
}

/// The pair at which the examples are evaluated.
inline constexpr ir::Point example_pair{.b = 1, .h = 0, .q = 4, .kv = 2, .q_len = 6, .kv_len = 6, .score = 1.5};

inline bool holds(const std::string& mask) {
  const Written program({.mask = mask}, bindings_for({.mask = mask}));
  return program.interpreter(program.written.mask).run(example_pair).integer != 0;
}

}  // namespace maskl::test
