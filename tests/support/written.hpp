// Programs lowered for their bindings, and points at which to compare two forms of one.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <utility>
#include <vector>

#include "abi/batch.h"
#include "compiler/ir/interpreter.hpp"
#include "compiler/lang/lang.hpp"

namespace maskl::test {

inline std::vector<ParamType> types_of(const Params& params) {
  std::vector<ParamType> types;
  for (const auto& [name, value] : params) {
    ParamType& type = types.emplace_back(ParamType{name});
    if (const auto* tensor = std::get_if<Tensor>(&value.held)) {
      type = {name, tensor->dtype, tensor->rank, true};
      if (tensor->rank > 0) type.row_length = tensor->shape[tensor->rank - 1];
    }
    if (std::holds_alternative<bool>(value.held)) type.dtype = DType::boolean;
    if (std::holds_alternative<double>(value.held)) type.dtype = DType::f32;
  }
  return types;
}

/// Texts as they lower for a call.
struct Written {
  explicit Written(const Source& source, Params bindings = {})
      : params(std::move(bindings)),
        written(lang::Parsed(source).lower(types_of(params), lang::Purpose::Call).program) {
    std::ranges::sort(params, {}, &Param::name);
    for (const Param& param : params) arguments.push_back(&param.value);
  }
  Written(const Written&) = delete;
  Written& operator=(const Written&) = delete;

  ir::Interpreter interpreter(ir::Id root, ir::InterpreterOptions options = {}) const {
    return {written.graph, root, arguments, std::move(options)};
  }

  Params params;
  std::vector<const Value*> arguments;
  ir::Program written;
};

/// MASKL_TEST_SEEDS asks for a longer search.
inline std::uint64_t seed_count(std::uint64_t usual) {
  const char* asked = std::getenv("MASKL_TEST_SEEDS");
  return asked != nullptr ? std::strtoull(asked, nullptr, 10) : usual;
}

inline int depth_of(std::uint64_t seed) { return 2 + static_cast<int>(seed % 4); }

inline std::int64_t below(std::mt19937_64& random, std::int64_t limit) {
  return static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(limit));
}

/// Mostly near 0, where the tensors are; sometimes negative, or at the limit on positions.
inline ir::Point random_sequence(std::mt19937_64& random, std::int64_t length) {
  const std::array<std::int64_t, 8> offsets{0, 0, 0, 0, 3, -17, -abi::position_limit, abi::position_limit - length};
  return {.b = below(random, 2),
          .h = below(random, 2),
          .q_offset = offsets[random() % offsets.size()],
          .kv_offset = offsets[random() % offsets.size()],
          .q_start = below(random, 3),
          .kv_start = below(random, 3),
          .q_len = length,
          .kv_len = length,
          .num_heads = 2};
}

inline ir::Point random_pair(std::mt19937_64& random, std::int64_t length) {
  ir::Point pair = random_sequence(random, length);
  pair.q = pair.q_offset + below(random, length);
  pair.kv = pair.kv_offset + below(random, length);
  pair.score = static_cast<double>(below(random, 33) - 16) / 4;
  return pair;
}

inline bool same_bits(double x, double y) {
  return (std::isnan(x) && std::isnan(y)) || std::bit_cast<std::uint64_t>(x) == std::bit_cast<std::uint64_t>(y);
}

inline bool same_bits(ir::Datum x, ir::Datum y) { return x.integer == y.integer && same_bits(x.real, y.real); }

}  // namespace maskl::test
