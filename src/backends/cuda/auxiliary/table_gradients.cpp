#include "backends/cuda/auxiliary/table_gradients.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "backends/cuda/auxiliary/parameter_sums.hpp"
#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/gradient_code.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/codegen/stages.hpp"
#include "backends/cuda/driver/gate.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "compiler/passes/tape.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

constexpr int finder_threads = 128;

// Best first, with the most stages. A warp that has two squares cannot take the dims in chunks.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {8,    128, 128,    4,     64},
    {8,    128, 64,     4,     576},
    {4,    64,  64,     4,     576},
};
// clang-format on

int bytes_of(const Tiles& tiles, int chunk_dims, DType dtype) {
  constexpr int of_run = 192;
  const int stage =
      2 * padded_tile_bytes(tiles.rows + tiles.columns, chunk_dims, dtype) + 3 * tiles.rows * 4 + abi::table_step_bytes;
  const int loading_warps = tiles.producer_warps > 0 ? tiles.producer_warps : tiles.warps;
  return tiles.stages * stage + tiles.warps * abi::square_tokens * abi::square_tokens * 4 +
         loading_warps * abi::warp_size * abi::table_step_bytes + of_run;
}

struct Shape {
  Tiles tiles;
  int chunk_dims;
};

/// The smallest fits in the 64 KiB that every GPU has.
Shape shape_for(const DeviceProgram& program, const Tiles& of_backward) {
  const Formats& formats = program.formats;
  const ProgramData& score = program.derived_score.value();
  const int dim = std::max(formats.head_dim, formats.value_dim);
  // Producers have too few registers for the functions that a large score calls.
  const bool has_producers =
      program.target.has_hopper_family && passes::compile_cost(score.graph(), score.roots()) <= costliest_unrolled;
  const int most_warps = has_producers ? 8 : 12;
  Shape shape{};
  for (int chunk_bytes = 128; chunk_bytes >= 32; chunk_bytes /= 2) {
    const std::int64_t chunks = ceil_div(dim, chunk_bytes / static_cast<int>(size_of(formats.dtype)));
    shape.chunk_dims = abi::round_up(static_cast<int>(ceil_div(dim, chunks)), abi::product_depth);
    for (const Tiles& choice : table) {
      // Backward has small tiles where sequences are short.
      if (choice.rows > std::max(of_backward.rows, 64) || (choice.widest == 64 && shape.chunk_dims < dim)) continue;
      Tiles& tiles = shape.tiles = choice;
      tiles.producer_warps = has_producers ? 4 : 0;
      for (; tiles.stages >= 2; --tiles.stages) {
        const bool fits = tiles.fit(bytes_of(tiles, shape.chunk_dims, formats.dtype), program.target, most_warps);
        if (fits && (tiles.stages == 2 || tiles.resident_blocks == most_warps / tiles.warps)) return shape;
      }
    }
  }
  return shape;
}

std::int64_t blocks_of(const abi::TableArguments& arguments) {
  return std::int64_t{arguments.planes} * arguments.rows.slots * arguments.runs * arguments.parts;
}

}  // namespace

TableGradients::Read::Read(const TableGradients& owner, const passes::ReadDerivative& read,
                           std::optional<schedule::TileAxes> axes, bool by_squares)
    : derivative(read),
      stored_by(axes),
      leaves_aligned_squares(by_squares),
      module([&owner, this] { return owner.source(*this); },
             [&owner, this](const Module& loaded, const Gpu& gpu) {
               return Entries{loaded.kernel("maskl_table_gradient", owner.tiles_.shared_bytes),
                              stored_by ? loaded.kernel("maskl_find_readers") : Kernel(),
                              stored_by ? ParameterSums::kernel_in(loaded, gpu) : Kernel()};
             }) {}

bool TableGradients::Read::is_needed_for(const abi::Batch& batch) const {
  if (!leaves_aligned_squares) return true;
  const auto q = runtime::known_offset(batch, batch.q), kv = runtime::known_offset(batch, batch.kv);
  return !q || !kv || !abi::aligns_squares(*q, *kv);
}

TableGradients::TableGradients(const DeviceProgram& program, const Tiles& of_backward)
    : program_(program), statistics_queries_(of_backward.columns) {
  if (!program.derived_score) return;
  const ProgramData& score = *program.derived_score;
  const std::vector<passes::ReadDerivative>& by_read = score.derivatives()->by_read;
  std::vector<bool> is_taken(by_read.size());
  std::vector<ir::Id> by_squares;
  // Each costs a module.
  const std::size_t most_reads = needs_tape(score.graph(), score.roots()) ? 0 : abi::most_classified_reads;
  for (const auto& [read, stored_by] : schedule::pair_gradients_of(score.graph(), *score.derivatives())) {
    if (reads_.size() == most_reads) break;
    const bool takes_squares = can_sum_by_squares(score, by_read[read].read);
    if (takes_squares) by_squares.push_back(by_read[read].read);
    is_taken[read] = !takes_squares;
    reads_.emplace_back(*this, by_read[read], stored_by, takes_squares);
    if (stored_by) stored_.set(parameter_of(reads_.back()));
  }
  std::vector<passes::ReadDerivative> left;
  for (std::size_t read = 0; read < by_read.size(); ++read) {
    if (!is_taken[read]) left.push_back(by_read[read]);
  }
  score_of_backward_.emplace(score.with_reads(std::move(left), std::move(by_squares)));
  const Shape shape = shape_for(program, of_backward);
  tiles_ = shape.tiles;
  chunk_dims_ = shape.chunk_dims;
}

std::size_t TableGradients::parameter_of(const Read& read) const {
  return static_cast<std::size_t>(program_.score.graph()[read.derivative.read].imm);
}

std::string TableGradients::source(const Read& read) const {
  using Parameters = std::vector<std::string>;
  std::string entries =
      emit_entry("maskl_table_gradient", tiles_.threads(),
                 Parameters{"BackwardArguments args", "TableArguments tables", "Mask::Data mask", "Score::Data score"},
                 "table_gradient_kernel<Config, Mask, Score>(args, tables, mask, score)", tiles_.resident_blocks);
  if (read.stored_by) {
    entries += emit_entry("maskl_find_readers", finder_threads,
                          Parameters{"Batch batch", "TableArguments tables", "Score::Data score"},
                          "find_readers_kernel<Config, Score>(batch, tables, score)") +
               ParameterSums::entry();
  }
  const auto integer = [](const char* name, auto value) {
    return fmt::format("static constexpr i32 {} = {};\n", name, value);
  };
  const std::string config = integer("producer_warps", tiles_.producer_warps) + integer("chunk_dims", chunk_dims_) +
                             integer("statistics_queries", statistics_queries_) +
                             integer("query_axis", read.stored_by ? static_cast<int>(read.stored_by->query) : -1) +
                             integer("key_axis", read.stored_by ? static_cast<int>(read.stored_by->key) : -1) +
                             constant("leaves_aligned_squares", read.leaves_aligned_squares);
  const std::string title = describe("Table gradient", tiles_);
  return attention_source(
      program_, program_.derived_score.value().holding(read.derivative),
      {.title = title, .tiles = tiles_, .includes = {"tables/kernel.cuh"}, .config = config, .entries = entries});
}

void TableGradients::add_modules(const abi::Batch* batch, ModuleList& modules) const {
  for (const Read& read : reads_) {
    if (batch == nullptr || read.is_needed_for(*batch)) modules.push_back(&read.module);
  }
}

/// Cuts rows into runs and readers into parts, so that the blocks end together. Costs count steps.
void TableGradients::cut(abi::TableArguments& arguments, std::int64_t columns, std::int64_t readers,
                         std::int64_t most_parts) const {
  constexpr double block_cost = 2, tile_cost = 1, parts_cost = 3;
  const std::int64_t resident = std::int64_t{program_.target.multiprocessors} * tiles_.resident_blocks;
  const std::int64_t rows = std::int64_t{arguments.planes} * arguments.rows.slots;
  const std::int64_t tiles = ceil_div(columns, tiles_.columns);
  const bool rows_differ = program_.mask.graph()[program_.mask.program().value].op != ir::Op::Const;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](std::int64_t run_tiles, std::int64_t parts) {
    const std::int64_t runs = ceil_div(tiles, run_tiles);
    const double waves = static_cast<double>(rows * runs * parts) / static_cast<double>(resident);
    const double of_block =
        block_cost + static_cast<double>(run_tiles) * (static_cast<double>(ceil_div(readers, parts)) + tile_cost);
    const double cost =
        std::max(std::ceil(waves), waves + (rows_differ ? 1 : 0)) * of_block + (parts > 1 ? parts_cost : 0);
    if (cost >= least) return;
    least = cost;
    arguments.runs = static_cast<int>(runs);
    arguments.run_tiles = static_cast<int>(run_tiles);
    arguments.parts = static_cast<int>(parts);
  };
  if (schedule::forces_split()) return consider(tiles, std::min<std::int64_t>(most_parts, 2));
  for (std::int64_t run_tiles = tiles; run_tiles > 1; run_tiles = ceil_div(run_tiles, 2)) consider(run_tiles, 1);
  for (int waves = 0; waves <= 3; ++waves)
    consider(1, std::clamp<std::int64_t>(waves * resident / (rows * tiles), 1, most_parts));
}

abi::TableArguments TableGradients::lay_out(const Read& read, const runtime::Problem& problem,
                                            Carver& workspace) const {
  const abi::Batch& batch = problem.batch;
  const Tensor& tensor = std::get<Tensor>(problem.arguments[parameter_of(read)]->held);
  const std::int64_t all_readers = std::int64_t{batch.sequences} * batch.heads;
  abi::TableArguments arguments{};
  if (tensor.elements() == 0 || !read.is_needed_for(batch)) return arguments;
  std::int64_t planes = 0, columns = 0, readers = 0;
  if (read.stored_by) {
    const std::int64_t rows = tensor.shape[read.stored_by->query];
    columns = tensor.shape[read.stored_by->key];
    planes = tensor.elements() / rows / columns;
    readers = std::max<std::int64_t>(all_readers / planes, 1);
    arguments.rows.slots = static_cast<int>(ceil_div(rows, tiles_.rows));
  } else {
    if (!runtime::has_queries(batch) || batch.kv.max_len == 0) return arguments;
    const Planes distinct = Planes::of(batch, program_.score.graph()[read.derivative.read].uses);
    columns = batch.kv.max_len;
    planes = distinct.heads;
    readers = all_readers / distinct.sequences / distinct.heads;
    arguments.rows = tiling_of(batch.q, distinct, tiles_.rows);
    arguments.shares_sequences = distinct.sequences == 1;
    arguments.shares_heads = distinct.heads == 1;
  }
  if (planes * arguments.rows.slots > std::numeric_limits<std::int32_t>::max())
    fail(ErrorCode::limit, "the gradient of a table has at most 2^31 rows of tiles");
  arguments.planes = static_cast<int>(planes);
  // What one sequence has to itself must be summed in the same order in any batch.
  const bool keeps_order = problem.batch_invariant && readers <= batch.heads;
  cut(arguments, columns, readers, keeps_order ? 1 : readers);
  if (!read.stored_by) return arguments;
  arguments.readers = workspace.take<abi::PlaneReaders>({planes});
  if (arguments.parts > 1) {
    arguments.part_elements = tensor.elements();
    arguments.gradient = workspace.take<float>({arguments.parts, tensor.elements()});
  }
  return arguments;
}

void TableGradients::reserve_workspace(const runtime::Problem& problem, Carver& workspace) const {
  for (const Read& read : reads_) lay_out(read, problem, workspace);
}

void TableGradients::launch(const runtime::Problem& problem, const abi::BackwardArguments& backward,
                            const runtime::GradientOperands& gradients, Carver& workspace,
                            const Bindings& bindings) const {
  const abi::Batch& batch = problem.batch;
  CUstream stream = bindings.stream;
  for (const Read& read : reads_) {
    abi::TableArguments arguments = lay_out(read, problem, workspace);
    if (arguments.planes == 0) continue;
    const runtime::ParameterGradient& gradient = gradients.d_params[parameter_of(read)];
    if (read.stored_by) {
      clear_words(arguments.readers, arguments.planes * std::int64_t{sizeof(abi::PlaneReaders) / 4}, stream);
      if (backward.work.items > 0) {
        read.module->find_readers.launch(
            {ceil_div(std::int64_t{batch.sequences} * batch.heads, finder_threads), finder_threads}, stream,
            {&batch, &arguments, bindings.score});
      }
      if (arguments.parts == 1) {
        arguments.gradient = gradient.data;
        arguments.is_narrow = gradient.dtype != DType::f32;
      }
    }
    read.module->gradient.launch({blocks_of(arguments), tiles_.threads()}, stream,
                                 {&backward, &arguments, bindings.mask, bindings.score});
    if (read.stored_by && arguments.parts > 1) {
      ParameterSums::round(
          read.module->round_sums,
          {static_cast<const float*>(arguments.gradient), {}, arguments.part_elements, arguments.parts}, gradient,
          stream);
    }
  }
}

}  // namespace maskl::cuda
