#include "backends/cuda/families/decoder.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "backends/cuda/auxiliary/staging.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int list_threads = abi::warp_size * abi::warp_size;
/// With batch_invariant. More would suit one long sequence, at the price of workspace for every sequence.
constexpr int parts_per_sequence = 16;

/// Of the combining kernel, each with four columns. Fewer lanes for a row leave more to share out its partial results.
int lanes_for_row(std::int64_t partials, int value_dim) {
  const auto share = static_cast<unsigned>(std::int64_t{abi::warp_size} * abi::partials_in_flight / partials);
  const unsigned whole_row = std::bit_ceil(static_cast<unsigned>(value_dim / 4));
  return std::clamp(static_cast<int>(std::min(std::bit_floor(share), whole_row)), 1, abi::warp_size);
}

int most_passing_tiles(const KernelConfig& config, const Gpu& gpu, int kv_heads) {
  // On an H100, sparing L2 gains 5 us when reading about its size, 2 us at 5 times that, and loses 4 us at 10 times.
  constexpr std::int64_t times_l2 = 6;
  // The blocks for each part of the values read the same keys.
  if (config.tiles.value_parts > 1) return 0;
  const Formats& formats = config.formats;
  const std::int64_t key_bytes =
      (formats.head_dim + formats.value_dim) * static_cast<std::int64_t>(size_of(formats.kv_dtype));
  return static_cast<int>(times_l2 * gpu.l2_bytes / (abi::tile_keys * key_bytes * kv_heads));
}

}  // namespace

std::string Decoder::source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score) {
  const std::string entries =
      emit_entry("maskl_list", list_threads, std::array<std::string, 2>{"Plan plan", "DecodeList list"},
                 "list_kernel(plan, list)") +
      attention_entry("decode", "DecodeArguments", config.tiles) +
      emit_entry("maskl_combine", abi::combining_warps * abi::warp_size,
                 std::array<std::string, 1>{"DecodeArguments args"}, "combine_kernel<Config>(args)") +
      Staging::entry();
  return attention_source(config,
                          {.includes = {"decode/combine.cuh", "decode/decode.cuh", "auxiliary/staging.cuh"},
                           .entries = entries,
                           .fills_score_tables = true},
                          mask, score);
}

abi::DecodeList Decoder::lay_out_list(const abi::Batch& batch, Carver& plan) {
  const std::int64_t tiles = batch.sequences * ceil_div(batch.kv.max_len, abi::tile_keys);
  if (tiles > std::numeric_limits<abi::i32>::max() / 2) {
    fail(ErrorCode::limit, "{} sequences of up to {} keys are too many to decode at once; is max_kv_len set?",
         batch.sequences, batch.kv.max_len);
  }
  return {plan.take<abi::DecodeTile>({tiles}), plan.take<abi::i32>({std::int64_t{batch.sequences} + 1})};
}

abi::DecodeArguments Decoder::split(const KernelConfig& config, const Gpu& gpu, const runtime::Problem& problem,
                                    Carver& workspace) {
  const abi::Batch& batch = problem.batch;
  const Tiles& tiles = config.tiles;
  abi::DecodeArguments arguments{};
  arguments.batch = batch;
  arguments.batch_invariant = problem.batch_invariant;
  // Otherwise all blocks are resident at once, with equal work, so they end together.
  arguments.parts = problem.batch_invariant
                        ? parts_per_sequence
                        : std::max(gpu.multiprocessors * tiles.resident_blocks / tiles.value_parts / batch.kv_heads, 1);
  arguments.partials_per_segment = batch.heads / batch.kv_heads * std::min(batch.q.max_len, abi::max_decode_queries);
  arguments.most_passing_tiles = most_passing_tiles(config, gpu, batch.kv_heads);

  const std::int64_t sequences = batch.sequences;
  // With batch_invariant this is the same in every batch, and so is the order of the sums.
  const std::int64_t usual_segments =
      problem.batch_invariant ? arguments.parts : ceil_div(arguments.parts, sequences) + 1;
  arguments.row_lanes = lanes_for_row(usual_segments, config.formats.value_dim);
  const std::int64_t segments = problem.batch_invariant ? sequences * arguments.parts : sequences + arguments.parts;
  arguments.partial_weights =
      workspace.take<abi::PartialWeight>({segments, batch.kv_heads, arguments.partials_per_segment});
  arguments.partial_values =
      workspace.take<float>({segments, batch.kv_heads, arguments.partials_per_segment, config.formats.value_dim});
  return arguments;
}

Decoder::Decoder(const KernelConfig& config, const Module& module)
    : tiles_(config.tiles),
      value_dim_(config.formats.value_dim),
      list_(module.kernel("maskl_list")),
      decode_(module.kernel("maskl_decode", tiles_.shared_bytes)),
      combine_(module.kernel("maskl_combine")) {}

void Decoder::list_tiles(const abi::Plan& tiles, const abi::DecodeList& list, CUstream stream) const {
  list_.launch({.threads = list_threads, .overlaps_previous = true}, stream, {&tiles, &list});
}

void Decoder::launch(abi::DecodeArguments arguments, const abi::DecodeList& list, const runtime::Operands& operands,
                     const Bindings& bindings) const {
  arguments.list = list;
  set_operands(arguments, operands);

  const abi::Batch& batch = arguments.batch;
  const std::int64_t parts = std::int64_t{arguments.parts} * (arguments.batch_invariant ? batch.sequences : 1);
  decode_.launch({parts * batch.kv_heads, tiles_.threads(), tiles_.value_parts}, bindings.stream,
                 {&arguments, bindings.mask, bindings.score});
  combine_.launch({.blocks = ceil_div(std::int64_t{batch.sequences} * batch.heads, abi::combining_warps),
                   .threads = abi::combining_warps * abi::warp_size,
                   .blocks_y = static_cast<int>(ceil_div(value_dim_, 4 * arguments.row_lanes)),
                   .overlaps_previous = true},
                  bindings.stream, {&arguments});
}

}  // namespace maskl::cuda
