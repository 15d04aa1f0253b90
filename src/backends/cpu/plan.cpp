#include "backends/cpu/plan.hpp"

#include <numeric>
#include <utility>

namespace maskl::cpu {
namespace {

/// Finding that a tile keeps nothing costs about a hundredth of attending to it, so more would gain little.
constexpr std::int64_t most_runs = 32;

/// Appends a run, or lengthens the last if the two are one.
void append(std::vector<Run>& runs, const Run& run) {
  if (!runs.empty() && runs.back().end == run.first && runs.back().block == run.block) {
    runs.back().end = run.end;
  } else {
    runs.push_back(run);
  }
}

/// At most `room` runs that cover all of those given.
std::vector<Run> fitted(std::span<const Run> given, std::size_t room) {
  std::vector<Run> runs;
  for (const Run& run : given) append(runs, run);
  if (runs.size() <= room) return runs;

  // The cuts that stay are those whose loss would give the mask the most tiles to try.
  const auto worth = [&](std::size_t cut) {
    const auto proved = [](const Run& run) { return run.block == Block::full ? run.end - run.first : 0; };
    return std::pair(runs[cut].first - runs[cut - 1].end + proved(runs[cut - 1]) + proved(runs[cut]), cut);
  };
  std::vector<std::size_t> cuts(runs.size() - 1);
  std::iota(cuts.begin(), cuts.end(), 1);
  std::ranges::nth_element(cuts, cuts.begin() + static_cast<std::ptrdiff_t>(room - 1), std::greater{}, worth);
  cuts.resize(room - 1);
  std::ranges::sort(cuts);
  cuts.push_back(runs.size());

  std::vector<Run> fewer;
  std::size_t first = 0;
  for (const std::size_t end : cuts) {
    fewer.push_back({runs[first].first, runs[end - 1].end, end == first + 1 ? runs[first].block : Block::partial});
    first = end;
  }
  return fewer;
}

}  // namespace

TilePlan::TilePlan(const passes::Optimised& program, const runtime::Problem& problem)
    : program_(program),
      batch_(problem.batch),
      tables_(program.graph, program.mask, problem),
      planes_(batch_, program.graph[program.mask.value].uses),
      layout_(batch_.q, planes_, tile_rows),
      runs_per_row_(std::min(runtime::ceil_div(batch_.kv.max_len, tile_columns), most_runs)),
      bytes_(checked_bytes(tables_.bytes(), layout_.rows(), runs_per_row_ * std::int64_t{sizeof(StoredRun)})) {}

void TilePlan::place(const void* memory, const Code& code) {
  tables_.place(memory, code);
  mask_ = code.mask;
  runs_ = static_cast<StoredRun*>(const_cast<void*>(memory)) + tables_.bytes() / sizeof(StoredRun);
}

void TilePlan::fill(const Code& code, int threads) const {
  tables_.fill(code.mask_tokens, threads);
  const auto store = [&](TileRow row, std::int64_t h, std::span<const Run> runs) {
    const std::span<StoredRun> stored = runs_of(row, h);
    auto next = stored.begin();
    for (const Run& run : fitted(runs, stored.size())) {
      *next++ = {static_cast<std::uint32_t>(run.first), static_cast<std::uint32_t>(run.end - run.first),
                 run.block == Block::full ? 1U : 0U};
    }
    if (next != stored.end()) *next = {};
  };
  classify_tiles(program_, code, batch_, tables_, {tile_rows, tile_columns, threads}, store);
}

std::vector<std::vector<Run>> TilePlan::transposed(std::int64_t b, std::int64_t h) const {
  const abi::Sequence sequence = abi::sequence_of(batch_, static_cast<abi::i32>(b));
  std::vector<std::vector<Run>> columns(static_cast<std::size_t>(runtime::ceil_div(sequence.kv.len, tile_columns)));
  for (std::int64_t row = 0; row * tile_rows < sequence.q.len; ++row) {
    for_each_tile({b, row}, h, 0, std::ssize(columns), [&](std::int64_t column, Block block) {
      append(columns[column], {row, row + 1, block});
    });
  }
  return columns;
}

}  // namespace maskl::cpu
