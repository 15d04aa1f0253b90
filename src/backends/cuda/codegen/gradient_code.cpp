#include "backends/cuda/codegen/gradient_code.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "abi/backward.h"
#include "backends/cuda/codegen/stages.hpp"
#include "compiler/passes/tape.hpp"
#include "compiler/schedule/tables.hpp"

namespace maskl::cuda {
namespace {

using schedule::Reach;

const char* name_of(const ProgramData& score, ir::Id read, Reach reach) {
  switch (reach) {
    case Reach::head: return "head";
    case Reach::query: return "query";
    case Reach::key: return "key";
    case Reach::distance: return "distance";
    case Reach::pair: break;
  }
  return std::ranges::count(score.reads_by_squares(), read) != 0 ? "distance_in_squares" : "pair";
}

bool has_few_reads(const ProgramData& score) {
  return score.derivatives()->by_read.size() <= abi::most_classified_reads;
}

/// Whether each read's gradient is the score's, times something that is the same throughout a tile.
bool only_adds_reads(const ProgramData& score) {
  const ir::Graph& graph = score.graph();
  return has_few_reads(score) &&
         std::ranges::all_of(score.derivatives()->by_read, [&](const passes::ReadDerivative& one) {
           return (graph[one.derivative].uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) == 0 &&
                  (graph[one.read].uses & ir::uses_score) == 0;
         });
}

}  // namespace

std::size_t cost_of_gradients(const ProgramData& score) {
  if (score.held_read()) return 0;
  const std::vector<Reach> reaches = schedule::reaches_of(score.graph(), score.roots());
  // Reads that are only added get their gradients after the score's own code.
  const bool adds = only_adds_reads(score) && score.graph()[score.derivatives()->by_score].op == ir::Op::Const;
  std::size_t cost = 0;
  for (const passes::ReadDerivative& one : score.derivatives()->by_read) {
    const Reach reach = reaches[ir::index_of(one.read)];
    cost += adds || (has_few_reads(score) && (reach == Reach::head || reach == Reach::key)) ? 2 : 20;
  }
  return cost;
}

bool can_sum_by_squares(const ProgramData& score, ir::Id read) {
  const std::size_t cost = passes::compile_cost(score.graph(), score.roots()) + cost_of_gradients(score);
  return has_few_reads(score) && cost <= costliest_unrolled && schedule::has_diagonals_in_squares(score.graph(), read);
}

std::string emit_read_classes(const ProgramData& score, bool inlined) {
  const std::vector<passes::ReadDerivative>& by_read = score.derivatives()->by_read;
  std::string choices;
  if (inlined && has_few_reads(score)) {
    const std::vector<Reach> reaches = schedule::reaches_of(score.graph(), score.roots());
    for (std::size_t i = 0; i < by_read.size(); ++i) {
      const ir::Id read = by_read[i].read;
      choices += fmt::format("read == {} ? Reach::{} : ", i, name_of(score, read, reaches[ir::index_of(read)]));
    }
  }
  return fmt::format(
      "static MASKL_INLINE constexpr Reach reach_of(i32 read) {{ return {}Reach::pair; }}\n"
      "static constexpr bool only_adds_reads = {};\n",
      choices, by_read.empty() || (inlined && only_adds_reads(score)));
}

}  // namespace maskl::cuda
