// The command line, parsed. What was not given is empty, so that each command can choose its own default.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "maskl/experimental.hpp"
#include "numbers.hpp"

namespace masklc {

struct Extent {
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  bool operator==(const Extent&) const = default;
};

enum class Layout : std::uint8_t { contiguous, packed, paged };

struct Options {
  std::string mask, score;
  std::vector<std::string> bindings, constants;
  std::string q_offset, kv_offset;
  std::string encoding = "UTF-8";
  std::optional<Labels> labels;

  std::string explained_arch;
  std::optional<std::int64_t> len, q_len, kv_len, batch, heads, kv_heads, head_dim, value_dim;
  std::optional<maskl::DType> dtype;
  std::optional<maskl::Device> device;
  std::optional<float> scale;
  int threads = 0;
  bool check_reads = false;
  bool trust_reads = false;

  std::string output;
  bool json = false;

  // emit
  maskl::experimental::EmitOptions emit;
  bool trace = false;

  // show and blocks
  Extent block{128, 128};
  std::int64_t sequence = 0, head = 0;
  std::optional<std::int64_t> size;

  // run and bench
  std::string q_file, k_file, v_file, lse_file;
  std::uint64_t seed = 0;
  bool verify = false;
  std::optional<std::int64_t> verify_rows;
  std::optional<double> tolerance;
  bool plan_only = false;
  bool backward = false, deterministic = false;
  std::vector<std::string> d_params;
  std::optional<float> dropout;

  // emit, explain and bench
  std::optional<Layout> layout, q_layout;
  std::optional<std::int64_t> page_size;
  std::string lens, q_lens, kv_lens;
  std::optional<maskl::DType> kv_dtype;
  bool sinks = false, batch_invariant = false;

  // export
  std::vector<std::string> types, archs;
  std::optional<bool> paged;

  // cache
  bool clear = false;
};

}  // namespace masklc
