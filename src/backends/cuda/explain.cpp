#include "backends/cuda/explain.hpp"

#include "backends/cuda/catalogue.hpp"
#include "backends/cuda/plan/orderer.hpp"
#include "compiler/schedule/override.hpp"
#include "compiler/schedule/tables.hpp"
#include "runtime/ordered_call.hpp"
#include "runtime/token_orders.hpp"

namespace maskl::cuda {
namespace {

std::string rows_of(const schedule::Part& part) {
  switch (part.rows) {
    case schedule::RowOrder::in_order: return "in order";
    case schedule::RowOrder::packed_heads: return fmt::format("in order, with {} heads packed", part.packed_heads);
    case schedule::RowOrder::list: return "those that share a list";
  }
  fail(ErrorCode::internal, "an order of rows has no name");
}

std::string keys_of(const schedule::Part& part) {
  switch (part.keys) {
    case schedule::KeyOrder::in_order: return "in order";
    case schedule::KeyOrder::pages: return "from pages";
    case schedule::KeyOrder::list: return "gathered from a list";
  }
  fail(ErrorCode::internal, "an order of keys has no name");
}

template <class Kernels>
experimental::ExplainedPart explained(const Kernels& kernels, const runtime::Problem& problem,
                                      const schedule::Part& part) {
  const schedule::Estimate& estimate = part.estimate;
  experimental::ExplainedPart words{.kernel = kernels[part.kernel]->name(),
                                    .fewest_queries = part.queries.fewest,
                                    .most_queries = part.queries.most,
                                    .rows = rows_of(part),
                                    .keys = keys_of(part),
                                    .split = part.split,
                                    .tile_queries = part.tile.queries,
                                    .tile_keys = part.tile.keys,
                                    .visits_tiles = part.keys != schedule::KeyOrder::list,
                                    .microseconds = estimate.microseconds};
  for (std::size_t other = 0; other < kernels.size(); ++other) {
    const std::optional<schedule::Part> rival = kernels[other]->propose(problem, part.queries);
    if (other == part.kernel || !rival) continue;
    words.rivals.push_back(fmt::format("{}: {:.0f} us", kernels[other]->name(), rival->estimate.microseconds));
  }
  const char* rank = words.rivals.empty() ? "the only kernel that can" : "the cheapest";
  words.reason = fmt::format("{}; it expects {:.0f} tiles, {:.1f} MB and {:.0f}% of the SMs' time in use, so {:.0f} us",
                             schedule::is_forced(words.kernel) ? "forced" : rank, estimate.tiles, estimate.bytes / 1e6,
                             100 * estimate.fullness, estimate.microseconds);
  return words;
}

experimental::Explanation explain_in_order(const passes::Optimised& program, const runtime::KernelKey& key,
                                           const std::string& arch, const runtime::Problem& problem) {
  const Catalogue catalogue(program, key, Target::named(arch));
  experimental::Explanation explanation{.reads = schedule::describe_reads(program.graph, program.score)};
  if (!runtime::has_queries(problem.batch)) return explanation;
  const schedule::Schedule chosen = catalogue.choose(problem);
  for (const schedule::Part& part : chosen.forward())
    explanation.parts.push_back(explained(catalogue.forward(), problem, part));
  if (chosen.backward) {
    explanation.parts.push_back(explained(catalogue.backward(), problem, *chosen.backward));
    explanation.parts.back().is_backward = true;
  }
  return explanation;
}

}  // namespace

experimental::Explanation explain(const passes::Optimised& program, const runtime::KernelKey& key,
                                  const std::string& arch, const runtime::Problem& problem) {
  const std::optional<schedule::OrderForm> form = runtime::order_form_of(program, key);
  std::optional<schedule::Boxes> boxes;
  if (form) boxes = runtime::TokenOrders(*form, box_costs(key)).choose(problem);
  if (!form || !boxes) return explain_in_order(program, key, arch, problem);
  if (!form->is_lattice) {
    experimental::Explanation explanation = explain_in_order(program, key, arch, problem);
    for (experimental::ExplainedPart& part : explanation.parts) {
      for (std::string* side : {&part.rows, &part.keys}) *side += ", or sorted into groups if the ids are shuffled";
    }
    return explanation;
  }

  const passes::Optimised reordered = schedule::reorder(*form, nullptr);
  experimental::Explanation explanation = explain_in_order(reordered, runtime::reordered_key(key, *form), arch,
                                                           runtime::OrderedCall(*form, problem, *boxes).in_slots());
  const char* globals = form->labels ? ", with global tokens apart" : "";
  for (experimental::ExplainedPart& part : explanation.parts) {
    part.most_queries = problem.batch.q.max_len;
    part.rows = fmt::format("in {}{}", schedule::describe(boxes->sides[0]), globals);
    part.keys = fmt::format("in {}{}", schedule::describe(boxes->sides[1]), globals);
    part.visits_tiles = false;
    if (part.is_backward) continue;
    part.microseconds = boxes->microseconds;
    part.reason = fmt::format("in boxes it expects {:.0f} us, and {:.0f} us in the caller's order", boxes->microseconds,
                              boxes->plain_microseconds);
    part.rivals.clear();
  }
  return explanation;
}

}  // namespace maskl::cuda
