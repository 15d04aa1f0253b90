#include "cuda/hopper/config.hpp"

#include <algorithm>

#include <sstream>

#include "cuda/hopper/tensor_map.hpp"

namespace maskl::cuda {

ForwardConfig ForwardConfig::choose(const Formats& formats, const ProgramData& score) {
  const bool has_score = score.graph()[score.program().value].op != ir::Op::Var;
  const bool is_narrow = formats.head_dim == 64;
  ForwardConfig config{.formats = formats,
                       .warpgroups = is_narrow ? 3 : 2,
                       .q_in_registers = !is_narrow && !has_score && !formats.dropout,
                       .q_stages = is_narrow ? 2 : 1,
                       .kv_stages = is_narrow ? 3 : 2,
                       .takes_turns = true,
                       .most_heads_per_tile = 4,
                       .l2_bytes = 32 << 20,
                       .extra = ""};
  if (const char* tune = std::getenv("MASKL_TUNE")) {  // TUNE
    std::istringstream words(tune);
    for (std::string word; words >> word;) {
      const std::string key = word.substr(0, word.find('=')), value = word.substr(word.find('=') + 1);
      if (key == "wg")
        config.warpgroups = std::stoi(value);
      else if (key == "qreg")
        config.q_in_registers = std::stoi(value);
      else if (key == "qs")
        config.q_stages = std::stoi(value);
      else if (key == "kvs")
        config.kv_stages = std::stoi(value);
      else if (key == "turns")
        config.takes_turns = std::stoi(value);
      else if (key == "pack")
        config.most_heads_per_tile = std::stoi(value);
      else if (key == "l2")
        config.l2_bytes = std::stol(value) << 20;
      else
        config.extra += "#define " + key + " " + value + "\n";
    }
  }
  return config;
}

int ForwardConfig::shared_bytes() const {
  constexpr int rings_and_barriers = 2048;
  const int row_bytes = 2 * formats.head_dim;
  const int stage_bytes = 2 * abi::tile_keys * row_bytes + tile_rows() * abi::words_per_query * 4;
  return (q_stages + 1) * tile_rows() * row_bytes + kv_stages * stage_bytes + rings_and_barriers;
}

std::string ForwardConfig::declaration() const {
  return fmt::format(
      "static constexpr i32 warpgroups = {};\n"
      "static constexpr bool q_in_registers = {};\n"
      "static constexpr u32 q_stages = {};\n"
      "static constexpr u32 kv_stages = {};\n"
      "static constexpr bool takes_turns = {};\n"
      "static constexpr u32 shared_bytes = {};\n",
      warpgroups, q_in_registers, q_stages, kv_stages, takes_turns, shared_bytes());
}

/// Heads that share a tile give it fewer queries, so it follows a mask's edges more closely. The plan's rows multiply.
int heads_per_tile(const ForwardConfig& config, const abi::Batch& batch, ir::Uses mask_uses) {
  constexpr std::int64_t most_words = 1 << 19;
  if ((mask_uses & ir::uses_h) != 0) return 1;
  const int warps = config.tile_rows() / warp_rows;
  const std::int64_t queries = batch.q.starts != nullptr
                                   ? batch.q.packed_tokens
                                   : std::int64_t{batch.q.max_len} * Planes::of(batch, mask_uses).sequences;
  const std::int64_t words =
      ceil_div(queries, config.tile_rows()) * ceil_div(batch.kv.max_len, abi::tile_keys * abi::span_tiles);
  int heads = std::min(config.most_heads_per_tile, warps);
  while (heads > 1 && (warps % heads != 0 || batch.heads / batch.kv_heads % heads != 0 || words * heads > most_words))
    --heads;
  return heads;
}

}  // namespace maskl::cuda
