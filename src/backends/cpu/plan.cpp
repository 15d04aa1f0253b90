#include "backends/cpu/plan.hpp"

#include <algorithm>

namespace maskl::cpu {

TilePlan::TilePlan(const passes::Optimised& program, const runtime::Problem& problem)
    : program_(program),
      batch_(problem.batch),
      tables_(program.graph, program.mask, problem),
      layout_(batch_.q, {batch_, program.graph[program.mask.value].uses}, tile_rows),
      words_per_row_(runtime::ceil_div(batch_.kv.max_len, tile_columns * tiles_per_word)),
      bytes_(checked_bytes(tables_.bytes(), layout_.rows(), words_per_row_ * std::int64_t{sizeof(Word)})) {}

void TilePlan::place(const void* memory, const Code& code) {
  tables_.place(memory, code);
  words_ = static_cast<Word*>(const_cast<void*>(memory)) + tables_.bytes() / sizeof(Word);
}

void TilePlan::fill(const Code& code, int threads) const {
  tables_.fill(code.mask_tokens, threads);
  const auto store = [&](TileRow row, std::int64_t h, std::span<const Run> runs) {
    Word* words = words_of(row, h);
    std::fill_n(words, words_per_row_, 0);
    for (const Run& run : runs) {
      const Word everywhere = static_cast<Word>(run.block) * 0x5555'5555'5555'5555U;
      for (std::int64_t column = run.first; column < run.end;) {
        const std::int64_t place = column % tiles_per_word;
        const std::int64_t count = std::min(run.end - column, tiles_per_word - place);
        words[column / tiles_per_word] |= everywhere >> 2 * (tiles_per_word - count) << 2 * place;
        column += count;
      }
    }
  };
  classify_tiles(program_, code, batch_, tables_, {tile_rows, tile_columns, threads}, store);
}

}  // namespace maskl::cpu
