#include "cuda/hopper/config.hpp"

#include <algorithm>
#include <limits>
#include <sstream>

namespace maskl::cuda {

ForwardConfig ForwardConfig::choose(const Formats& formats, const ProgramData& score) {
  const bool has_score = score.graph()[score.program().value].op != ir::Op::Var;
  const bool is_narrow = formats.head_dim == 64;
  ForwardConfig config{.formats = formats,
                       .warpgroups = is_narrow && !has_score ? 3 : 2,
                       .q_in_registers = is_narrow == has_score,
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
  constexpr int warp_rows = 16;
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

ForwardSchedule schedule_for(const ForwardConfig& config, const abi::Grid& grid) {
  const abi::Batch& batch = grid.batch;
  const int heads_in_tile = config.tile_rows() / grid.rows.size;
  const std::int64_t copies = std::int64_t{batch.sequences} / grid.sequences * (batch.heads / heads_in_tile);
  const std::int64_t items = copies * grid.rows.slots;
  if (items > std::numeric_limits<std::int32_t>::max()) {
    fail(ErrorCode::limit, "a call has at most 2^31 tiles of queries, and this one has {}", items);
  }

  // A section's rows are reordered freely, so they should read no more keys of one head than L2 holds.
  const std::int64_t cached_keys = config.l2_bytes / (4 * config.formats.head_dim);
  const std::int64_t sections = ceil_div(grid.rows.slots, std::max<std::int64_t>(cached_keys / grid.rows.size, 1));
  const std::int64_t section_rows = ceil_div(grid.rows.slots, sections);
  const std::int64_t all_keys =
      batch.kv.starts != nullptr ? batch.kv.packed_tokens : std::int64_t{batch.kv.max_len} * grid.sequences;
  const std::int64_t section_keys = std::max<std::int64_t>({all_keys / sections, batch.kv.max_len, 1});

  const std::int64_t copies_per_kv_head = batch.heads / batch.kv_heads / heads_in_tile;
  const std::int64_t kv_heads = copies / copies_per_kv_head;
  const std::int64_t runs = ceil_div(kv_heads, std::max<std::int64_t>(cached_keys / section_keys, 1));
  return {heads_in_tile, static_cast<int>(section_rows), static_cast<int>(copies),
          static_cast<int>(ceil_div(kv_heads, runs) * copies_per_kv_head), static_cast<std::uint32_t>(items)};
}

}  // namespace maskl::cuda
