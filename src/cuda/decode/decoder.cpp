#include "cuda/decode/decoder.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "cuda/emit/program.hpp"
#include "cuda/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int stages = 3;
constexpr int decode_threads = abi::decode_warps * abi::warp_size;
constexpr int list_threads = abi::warp_size * abi::warp_size;
/// With batch_invariant. More would suit one long sequence, at the price of workspace for every sequence.
constexpr int parts_per_sequence = 16;

int row_bytes(const Formats& formats) { return formats.head_dim * static_cast<int>(size_of(formats.kv_dtype)); }

int shared_bytes(const Formats& formats) {
  constexpr int step_keys = 64;
  constexpr int padding = 16;
  constexpr int mask_bytes = 1024;
  return stages * (2 * step_keys * (row_bytes(formats) + padding) + mask_bytes);
}

/// As many as shared memory and registers hold.
int blocks_per_multiprocessor(const Formats& formats) { return row_bytes(formats) > 128 ? 2 : 3; }

}  // namespace

std::string Decoder::source(const Formats& formats, const ProgramData& mask, const ProgramData& score) {
  const std::string entries =
      emit_entry("maskl_list", list_threads, std::array<std::string, 2>{"Plan plan", "DecodeList list"},
                 "list_kernel(plan, list)") +
      attention_entry("decode", "DecodeArguments", decode_threads, blocks_per_multiprocessor(formats)) +
      emit_entry("maskl_combine", abi::most_combining_warps * abi::warp_size,
                 std::array<std::string, 1>{"DecodeArguments args"}, "combine_kernel<Config>(args)");
  return attention_source(
      {.formats = formats,
       .includes = {"decode/combine.cuh", "decode/decode.cuh"},
       .config = fmt::format("static constexpr i32 stages = {};\nstatic constexpr u32 shared_bytes = {};\n", stages,
                             shared_bytes(formats)),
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

abi::DecodeArguments Decoder::split(const Formats& formats, const Gpu& gpu, const runtime::Problem& problem,
                                    Carver& workspace) {
  const abi::Batch& batch = problem.batch;
  abi::DecodeArguments arguments{};
  arguments.batch = batch;
  arguments.batch_invariant = problem.batch_invariant;
  // Otherwise all blocks are resident at once, with equal work, so they end together.
  arguments.parts = problem.batch_invariant
                        ? parts_per_sequence
                        : std::max(gpu.multiprocessors * blocks_per_multiprocessor(formats) / batch.kv_heads, 1);
  const int rows = batch.heads / batch.kv_heads * std::min(batch.q.max_len, abi::max_decode_queries);
  arguments.partials_per_segment = std::min(abi::decode_warps * rows, std::max(abi::decode_warps * 16, rows));

  const std::int64_t sequences = batch.sequences;
  const std::int64_t segments = problem.batch_invariant ? sequences * arguments.parts : sequences + arguments.parts;
  arguments.partial_weights =
      workspace.take<abi::PartialWeight>({segments, batch.kv_heads, arguments.partials_per_segment});
  arguments.partial_values =
      workspace.take<float>({segments, batch.kv_heads, arguments.partials_per_segment, formats.head_dim});
  return arguments;
}

Decoder::Decoder(const Formats& formats, const Module& module)
    : list_(module.kernel("maskl_list")),
      decode_(module.kernel("maskl_decode", shared_bytes(formats))),
      combine_(module.kernel("maskl_combine")) {}

void Decoder::list_tiles(const abi::Plan& tiles, const abi::DecodeList& list, CUstream stream) const {
  list_.launch({.threads = list_threads, .overlaps_previous = true}, stream, {&tiles, &list});
}

void Decoder::launch(abi::DecodeArguments arguments, const abi::DecodeList& list, const runtime::Operands& operands,
                     const Bindings& bindings) const {
  arguments.list = list;
  arguments.q = strided(operands.q);
  arguments.k = strided(operands.k);
  arguments.v = strided(operands.v);
  arguments.results = results_of(operands);
  arguments.pages = pages_of(operands);
  arguments.k_scale = per_head(operands.k_scale);
  arguments.v_scale = per_head(operands.v_scale);
  arguments.dropout = operands.dropout;
  arguments.scale = operands.scale;

  const abi::Batch& batch = arguments.batch;
  const std::int64_t parts = std::int64_t{arguments.parts} * (arguments.batch_invariant ? batch.sequences : 1);
  decode_.launch({parts * batch.kv_heads, decode_threads}, bindings.stream,
                 {&arguments, bindings.mask, bindings.score});
  // About one warp for each segment of a sequence.
  const int warps = std::clamp(static_cast<int>(parts / batch.sequences), 1, abi::most_combining_warps);
  combine_.launch({.blocks = std::int64_t{batch.sequences} * batch.heads,
                   .threads = warps * abi::warp_size,
                   .overlaps_previous = true},
                  bindings.stream, {&arguments});
}

}  // namespace maskl::cuda
