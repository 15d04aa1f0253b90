#include "cuda/decoder.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "cuda/emit/program.hpp"
#include "cuda/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int list_threads = abi::warp_size * abi::warp_size;
/// With batch_invariant. More would suit one long sequence, at the price of workspace for every sequence.
constexpr int parts_per_sequence = 16;

}  // namespace

std::string Decoder::source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score) {
  const std::string entries =
      emit_entry("maskl_list", list_threads, std::array<std::string, 2>{"Plan plan", "DecodeList list"},
                 "list_kernel(plan, list)") +
      attention_entry("decode", "DecodeArguments", config.tiles) +
      emit_entry("maskl_combine", abi::most_combining_warps * abi::warp_size,
                 std::array<std::string, 1>{"DecodeArguments args"}, "combine_kernel<Config>(args)");
  return attention_source(
      config, {.includes = {"decode/combine.cuh", "decode/decode.cuh"}, .entries = entries, .has_call_passes = true},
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
  const int rows = batch.heads / batch.kv_heads * std::min(batch.q.max_len, abi::max_decode_queries);
  arguments.partials_per_segment = std::min(tiles.warps * rows, std::max(tiles.rows, rows));

  const std::int64_t sequences = batch.sequences;
  const std::int64_t segments = problem.batch_invariant ? sequences * arguments.parts : sequences + arguments.parts;
  arguments.partial_weights =
      workspace.take<abi::PartialWeight>({segments, batch.kv_heads, arguments.partials_per_segment});
  arguments.partial_values =
      workspace.take<float>({segments, batch.kv_heads, arguments.partials_per_segment, config.formats.value_dim});
  return arguments;
}

Decoder::Decoder(const KernelConfig& config, const Module& module)
    : tiles_(config.tiles),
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
  // About one warp for each segment of a sequence.
  const int warps = std::clamp(static_cast<int>(parts / batch.sequences), 1, abi::most_combining_warps);
  combine_.launch({.blocks = std::int64_t{batch.sequences} * batch.heads,
                   .threads = warps * abi::warp_size,
                   .overlaps_previous = true},
                  bindings.stream, {&arguments});
}

}  // namespace maskl::cuda
