#include "support/random_program.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <map>
#include <random>
#include <string_view>
#include <utility>

namespace maskl::test {
namespace {

using Bytes = std::vector<std::byte>;
using Patterns = std::initializer_list<std::string_view>;

constexpr std::int64_t least = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t greatest = std::numeric_limits<std::int64_t>::max();
constexpr float infinity = std::numeric_limits<float>::infinity();

// In a pattern, $b, $i and $f stand for a bool, an int and a float; $q and $k for an int that varies with q alone or kv
// alone; $u for one that varies with neither; $d for a divisor; $n for an int parameter; and $s for a shift count.
// $I and $F are short rows of ints and floats.
// clang-format off
const Patterns bool_patterns = {
    "($i < $i)", "($i <= $i)", "($i > $u)", "($i >= $u)", "($i == $i)", "($i != $i)", "($q < $k)", "($q >= $k)",
    "($q == $k)", "($q != $k)", "($u <= $i < $u)", "(q - kv < $q)", "($f < $f)", "($f >= $f)", "($f == $f)",
    "($f != $f)", "($i <= $f)", "($b && $b)", "($b and $b)", "($b && $b && $b)", "($b || $b)", "($b or $b)", "(!$b)",
    "($b ^ $b)", "($b == $b)", "($b ? $b : $b)", "bool($i)", "($q > 0 && $q == $k)", "($k < $u || $b)",
    "(hash($q // $n, $k // $n) % 3 == 0)", "any($I == $i)", "all($F < $f)"};
const Patterns int_patterns = {
    "($i + $i)", "($i - $i)", "($q - $k)", "($i + $u)", "($u - $i)", "($i * $i)", "($i * $u)", "($i // $d)",
    "($i % $d)", "($i // $n)", "($i % $n)", "(-$i)", "(~$i)", "($i ** 2)", "abs($i)", "sign($i)", "min($i, $i)",
    "max($i, $i)", "clamp($i, $u, $u)", "($i << $s)", "($i >> $s)", "($i & $i)", "($i & 7)", "($i | $i)",
    "($i ^ ($i + $n))", "ilog2($i)", "(hash($i, $i) % 5)", "hash($i)", "where($b, $i, $i)", "int($b)", "int($f)",
    "sum($I > $i)", "max($I)"};
const Patterns float_patterns = {
    "($f + $f)", "($f - $f)", "($f * $f)", "($f / ($f + $n))", "($f / 4.0)", "($f + $i)", "($f * $i)", "(-$f)",
    "abs($f)", "sign($f)", "min($f, $f)", "max($f, $f)", "($f ** 2)", "($f ** 0.5)", "pow($f, $f)", "exp($f)",
    "exp2($f)", "log($f)", "log2($f)", "log1p($f)", "sqrt($f)", "rsqrt($f)", "tanh($f)", "sigmoid($f)", "erf($f)",
    "sin($f)", "cos($f)", "floor($f)", "ceil($f)", "round($f)", "($f if $b else $f)", "float($i)", "float($i)",
    "float($b)", "float($f)", "double($f)", "bf16($f)", "f16($f)", "expm1($f)", "tan(tanh($f))", "atan($f)",
    "($f // ($f + $n))", "($f % 1.6)", "fmod($f, $f)", "with_gradient($f, $f)", "detach($f)", "dot($F, $F)",
    "min($F * $f)"};
const Patterns uniform_names = {
    "b", "h", "q_offset", "kv_offset", "q_start", "kv_start", "q_len", "kv_len", "num_heads", "num_kv_heads"};
// clang-format on

enum class Kind : std::uint8_t { boolean, integer, real };

/// Which of the pair's values an expression may read.
struct Scope {
  bool q = true, kv = true, score = false;
  bool count = true;  ///< False inside a count's row and value.
};

struct Binding {
  Value value;
  std::shared_ptr<Bytes> memory;
};

class Generator {
 public:
  Generator(std::uint64_t seed, const RandomOptions& options) : random_(seed), options_(options) {}

  RandomProgram program() {
    RandomProgram result;
    result.mask = expression(Kind::boolean, options_.depth, {});
    if (options_.score == RandomScore::bounded) {
      result.score = expand("let x = $f; let s = score + where(x == x, clamp(x, -3.0, 3.0), 0.0); ", 3, {});
      result.score += expand(pick({"s", "2 * tanh(s)", "where($b, s, -inf)", "where($b, -inf, s)"}), 2, {});
    } else if (options_.score == RandomScore::any) {
      result.score = expand(pick({"$f", "score + $f", "where($b, $f, -inf)"}), options_.depth, {.score = true});
    }
    for (const auto& [name, binding] : bindings_) {
      result.params.push_back({name, binding.value});
      result.memory.push_back(binding.memory);
    }
    return result;
  }

 private:
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  std::int64_t int_value() {
    if (!one_in(7)) return one_in(2) ? between(-2, 8) : between(-options_.positions / 2, options_.positions);
    const auto edge =
        pick<std::int64_t>({least + 3, greatest - 3, 1LL << 62, -(1LL << 62), 1LL << 31, -(1LL << 31), 1LL << 32});
    return edge + between(-3, 3);
  }

  float float_value() {
    if (!one_in(8)) return static_cast<float>(between(-16, 40)) / 4;
    return pick({0.0F, -0.0F, infinity, -infinity, std::numeric_limits<float>::quiet_NaN(), 3e38F, -1e19F, 1e-40F});
  }

  /// An element's bytes are the low ones of the result.
  std::int64_t element_bits(DType dtype) {
    switch (dtype) {
      case DType::boolean: return between(0, 1);
      case DType::f16:
        return one_in(16) ? pick({0, 0x8000, 0x7C00, 0xFC00, 0x7E00, 1})
                          : between(0x30, 0x4F) * 0x100 + pick({0, 0x8000});
      case DType::bf16: return std::bit_cast<std::uint32_t>(float_value()) >> 16;
      case DType::f32: return std::bit_cast<std::uint32_t>(float_value());
      case DType::f64: return std::bit_cast<std::int64_t>(float_value() * 1.0000001);
      default: return one_in(2) ? between(0, 3) : int_value();
    }
  }

  Binding make_tensor(Kind kind, int rank, std::int64_t row_length = 0) {
    using Format = std::pair<DType, std::int64_t>;
    Format format{DType::boolean, 1};
    if (kind == Kind::integer) {
      format = pick<Format>(
          {{DType::u8, 1}, {DType::i8, 1}, {DType::i16, 2}, {DType::i32, 4}, {DType::i64, 8}, {DType::i64, 8}});
    } else if (kind == Kind::real) {
      format = pick<Format>({{DType::f16, 2}, {DType::bf16, 2}, {DType::f32, 4}, {DType::f64, 8}});
    }
    const auto [dtype, size] = format;

    Tensor tensor{.dtype = dtype, .rank = rank};
    std::int64_t extent = 1;
    std::int64_t origin = 0;
    const bool column_major = one_in(5);
    for (int i = 0; i < rank; ++i) {
      const auto axis = static_cast<std::size_t>(column_major ? i : rank - 1 - i);
      const bool is_long = static_cast<int>(axis) == rank - 1 ? !one_in(4) : rank == 2 && one_in(4);
      tensor.shape[axis] = is_long ? options_.positions + between(0, 2) : between(one_in(20) ? 0 : 1, 6);
      if (row_length > 0) tensor.shape[axis] = static_cast<int>(axis) == rank - 1 ? row_length : options_.positions;
      tensor.strides[axis] = extent * pick({1, 1, 1, 1, 1, 1, 2, -1, -1, 0});
      const std::int64_t reach = std::abs(tensor.strides[axis]) * std::max<std::int64_t>(tensor.shape[axis] - 1, 0);
      if (tensor.strides[axis] < 0) origin += reach;
      extent += reach;
    }

    auto memory = std::make_shared<Bytes>(static_cast<std::size_t>(extent * size));
    const std::int64_t run = pick<std::int64_t>({1, 3, options_.positions / 4 + 1, options_.positions / 2 + 1});
    const bool sorted = kind == Kind::integer && rank > 0 && one_in(3);
    std::int64_t bits = sorted ? 0 : element_bits(dtype);
    for (std::int64_t i = 0; i < extent; ++i) {
      if (one_in(run)) bits = sorted ? bits + between(1, 3) : element_bits(dtype);
      std::memcpy(memory->data() + i * size, &bits, static_cast<std::size_t>(size));
    }
    tensor.data = memory->data() + origin * size;
    return {tensor, memory};
  }

  std::string scalar(Kind kind) {
    std::string name =
        kind == Kind::boolean ? "flag" : (kind == Kind::integer ? "n" : "x") + std::to_string(between(0, 2));
    if (bindings_.contains(name)) return name;
    if (one_in(4)) {
      bindings_[name] = make_tensor(kind, 0);
    } else {
      bindings_[name].value = kind == Kind::boolean
                                  ? Value(one_in(2))
                                  : (kind == Kind::integer ? Value(int_value()) : Value(float_value()));
    }
    return name;
  }

  /// A tensor's name and indices. A row lacks the last index.
  std::string subscript(Kind kind, bool is_row, int depth, Scope scope) {
    const int rank = pick({1, 1, 1, 2, 2, 3});
    std::string text =
        (kind == Kind::boolean ? "flags" : (kind == Kind::integer ? "ints" : "reals")) + std::to_string(rank);
    if (!bindings_.contains(text)) bindings_[text] = make_tensor(kind, rank);
    const auto shape = std::get<Tensor>(bindings_[text].value.held).shape;
    for (int axis = 0; axis < rank - (is_row ? 1 : 0); ++axis) {
      const std::string at = index(shape[static_cast<std::size_t>(axis)], depth, scope);
      text += "[" + at + "]";
    }
    return text;
  }

  std::string index(std::int64_t size, int depth, Scope scope) {
    if (one_in(4) || size == 0) return expand("$i + 1", depth, scope);
    if ((!scope.q && !scope.kv) || (size < options_.positions && one_in(3))) {
      return size >= std::max(options_.batch, options_.heads) ? pick({"b", "h", "-1"}) : "0";
    }
    const std::string name = position(scope);
    return size >= options_.positions ? name : name + " // " + std::to_string(options_.positions / size + 1);
  }

  std::string short_row(Kind kind, Scope scope) {
    const std::string name = kind == Kind::integer ? "int_rows" : "real_rows";
    if (!bindings_.contains(name)) bindings_[name] = make_tensor(kind, 2, 3);
    return name + "[" + (scope.q || scope.kv ? position(scope) : "0") + "]";
  }

  std::string position(Scope scope) { return scope.q && (!scope.kv || one_in(2)) ? "q" : "kv"; }

  /// count, segment, len or `in`.
  std::string search(Kind gives, int depth, Scope scope) {
    const Kind element = pick({Kind::integer, Kind::integer, Kind::integer, Kind::boolean, Kind::real});
    const Scope uniform{.q = false, .kv = false, .count = false};
    if (gives == Kind::boolean) {
      const std::string wanted = expression(element, depth - 1, scope);
      const std::string op = pick({" in ", " not in "});
      return "(" + wanted + op + subscript(element, true, depth, scope) + ")";
    }
    if (one_in(8)) return "len(" + subscript(element, true, 1, uniform) + ")";
    const std::string at = expand("$i", depth, scope);
    if (!scope.count || one_in(2)) return "segment(" + subscript(Kind::integer, true, 1, uniform) + ", " + at + ")";
    const std::string value = element == Kind::integer && one_in(2) ? "1" : leaf(element, uniform);
    return "count(" + subscript(element, true, 1, uniform) + ", " + value + ", " + at + ")";
  }

  std::string leaf(Kind kind, Scope scope) {
    const bool varies = (scope.q || scope.kv) && !one_in(5);
    if (kind == Kind::boolean) {
      if (varies)
        return expand(scope.q && scope.kv ? pick({"causal", "window($n)", "chunk($n)", "($q == $k)"}) : "($i < $n)", 1,
                      scope);
      return one_in(4) ? pick({"true", "false"}) : scalar(kind);
    }
    if (kind == Kind::real) {
      if (scope.score && one_in(2)) return "score";
      if (varies && one_in(2)) return expand("(0.25 * $i)", 1, scope);
      return one_in(2) ? scalar(kind) : pick({"0.0", "1.0", "(-1.0)", "0.5", "2.0", "7.25", "1e30", "inf"});
    }
    if (varies) return scope.q && scope.kv && one_in(3) ? "(q - kv)" : position(scope);
    if (one_in(6)) return std::string(pick(uniform_names));
    if (one_in(2)) return scalar(kind);
    const std::int64_t value = int_value();
    return value == least ? "(-" + std::to_string(greatest) + " - 1)" : "(" + std::to_string(value) + ")";
  }

  std::string expression(Kind kind, int depth, Scope scope) {
    const bool is_root = depth == options_.depth;
    if (depth <= 0 || (!is_root && one_in(5))) {
      return depth >= 0 && one_in(4) ? subscript(kind, false, 0, scope) : leaf(kind, scope);
    }
    if (one_in(is_root ? 16 : 8)) return subscript(kind, false, depth, scope);
    if (kind != Kind::real && one_in(12)) return search(kind, depth, scope);
    return expand(pick(kind == Kind::boolean ? bool_patterns : (kind == Kind::integer ? int_patterns : float_patterns)),
                  depth, scope);
  }

  std::string hole(char letter, int depth, Scope scope) {
    switch (letter) {
      case 'b': return expression(Kind::boolean, depth, scope);
      case 'f': return expression(Kind::real, depth, scope);
      case 'q': return expression(Kind::integer, depth, {.q = scope.q, .kv = false, .count = scope.count});
      case 'k': return expression(Kind::integer, depth, {.q = false, .kv = scope.kv, .count = scope.count});
      case 'u': return expression(Kind::integer, std::min(depth, 1), {.q = false, .kv = false, .count = scope.count});
      case 'd':
        return one_in(4) ? expand("($i + $n)", depth + 1, scope)
                         : pick({"1", "2", "3", "4", "7", "16", "(-1)", "(-5)"});
      case 'I': return short_row(Kind::integer, scope);
      case 'F': return short_row(Kind::real, scope);
      case 'n': return scalar(Kind::integer);
      case 's': return one_in(3) ? expression(Kind::integer, depth, scope) : pick({"1", "2", "4", "31", "62", "63"});
      default: return expression(Kind::integer, depth, scope);
    }
  }

  std::string expand(std::string_view pattern, int depth, Scope scope) {
    // The one pattern that names positions outright.
    if (pattern.find("kv") != std::string_view::npos && !(scope.q && scope.kv)) pattern = "($i < $i)";
    std::string text;
    for (std::size_t i = 0; i < pattern.size(); ++i) {
      if (pattern[i] == '$') {
        text += hole(pattern[++i], depth - 1, scope);
      } else {
        text += pattern[i];
      }
    }
    return text;
  }

  std::mt19937_64 random_;
  RandomOptions options_;
  std::map<std::string, Binding> bindings_;
};

}  // namespace

Params RandomProgram::params_on(Device device, const std::function<void*(std::span<const std::byte>)>& copy) const {
  Params moved = params;
  for (std::size_t i = 0; i < moved.size(); ++i) {
    if (auto* tensor = std::get_if<Tensor>(&moved[i].value.held)) {
      const std::ptrdiff_t origin = static_cast<const std::byte*>(tensor->data) - memory[i]->data();
      tensor->data = static_cast<std::byte*>(copy(*memory[i])) + origin;
      tensor->device = device;
    }
  }
  return moved;
}

RandomProgram random_program(std::uint64_t seed, const RandomOptions& options) {
  return Generator(seed, options).program();
}

}  // namespace maskl::test
