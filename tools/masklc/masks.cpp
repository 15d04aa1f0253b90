// The commands that write masks out: eval and blocks.
#include <algorithm>
#include <span>

#include "commands.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "npy.hpp"
#include "problem.hpp"

namespace masklc {
namespace {

using maskl::Block;
using maskl::BlockMask;

Shape full_shape(const BlockMask& mask, const Sizes& sizes) {
  return {sizes.batch, sizes.heads, mask.rows, mask.columns};
}

/// A mask that ignores b or h holds one plane for all of them. This is how many each plane stands for.
std::int64_t copies_of(const BlockMask& mask, const Sizes& sizes) {
  return sizes.batch * sizes.heads / std::max<std::int64_t>(mask.batch * mask.heads, 1);
}

std::int64_t count_of(Block kind, const BlockMask& mask, const Sizes& sizes) {
  return std::ranges::count(mask.blocks, kind) * copies_of(mask, sizes);
}

/// Visits each row of [batch, heads, rows] in order, with the index of its plane.
template <class Visit>
void for_each_row(const BlockMask& mask, const Sizes& sizes, const Visit& visit) {
  for (std::int64_t plane = 0; plane < sizes.batch * sizes.heads; ++plane) {
    const std::int64_t stored = plane / sizes.heads % mask.batch * mask.heads + plane % mask.heads;
    for (std::int64_t row = 0; row < mask.rows; ++row) {
      visit(plane, row, std::span(mask.blocks).subspan((stored * mask.rows + row) * mask.columns, mask.columns));
    }
  }
}

/// As bools, a pair is true where its block is full.
void save(const std::string& path, maskl::DType dtype, const BlockMask& mask, const Sizes& sizes) {
  const Progress progress("writing " + path);
  OutputFile file = start_npy(path, dtype, full_shape(mask, sizes));
  const int shift = dtype == maskl::DType::boolean ? 1 : 0;
  std::vector<std::uint8_t> bytes(mask.columns);
  for_each_row(mask, sizes, [&](std::int64_t, std::int64_t, std::span<const Block> blocks) {
    std::ranges::transform(blocks, bytes.begin(), [&](Block block) { return static_cast<int>(block) >> shift; });
    file.write(bytes.data(), bytes.size());
  });
  file.close();
}

std::string as_digits(const BlockMask& mask, const Sizes& sizes) {
  std::string text;
  for_each_row(mask, sizes, [&](std::int64_t plane, std::int64_t row, std::span<const Block> blocks) {
    if (row == 0 && sizes.batch * sizes.heads > 1) {
      text += fmt::format("b = {}, h = {}\n", plane / sizes.heads, plane % sizes.heads);
    }
    for (const Block block : blocks) text += block == Block::full ? '1' : '0';
    text += '\n';
  });
  return text;
}

double share(std::int64_t part, std::int64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

Report eval(const Options& options) {
  constexpr std::int64_t most_printed = 1 << 20, most_in_a_plane = std::int64_t{1} << 32;
  const Sizes sizes = sizes_of(options);
  if (sizes.q_len * sizes.kv_len > most_in_a_plane) {
    fail("a dense {} x {} mask would take {}; 'masklc blocks' and 'masklc show' work at any length", sizes.q_len,
         sizes.kv_len, byte_size(sizes.q_len * sizes.kv_len));
  }
  const auto pairs =
      static_cast<std::int64_t>(bytes_of(maskl::DType::boolean, {sizes.batch, sizes.heads, sizes.q_len, sizes.kv_len}));
  const bool is_printed = options.output.empty() && !options.json;
  if (is_printed && pairs > most_printed) fail<UsageError>("{} pairs are too many to print; give -o FILE.npy", pairs);

  const Problem problem(options, sizes);
  return on_device(options, [&](maskl::Device device) {
    const BlockMask mask = Call(problem, device).block_mask({1, 1});
    if (!options.output.empty()) save(options.output, maskl::DType::boolean, mask, sizes);
    const std::int64_t kept = count_of(Block::full, mask, sizes);
    Report report{.text = is_printed ? as_digits(mask, sizes) : ""};
    report.line("kept", "{} of {} pairs ({})", kept, pairs, percent(share(kept, pairs)));
    report.set("shape", full_shape(mask, sizes));
    report.set("kept", kept);
    report.set("pairs", pairs);
    return report;
  });
}

Report blocks(const Options& options) {
  const Problem problem(options, sizes_of(options));
  return on_device(options, [&](maskl::Device device) {
    const Sizes& sizes = problem.sizes;
    const BlockMask mask = Call(problem, device).block_mask(options.block);
    if (!options.output.empty()) save(options.output, maskl::DType::u8, mask, sizes);
    const std::int64_t total = std::ssize(mask.blocks) * copies_of(mask, sizes);
    Report report;
    report.line("tiles", "{} of {} x {}, as {}", total, options.block.rows, options.block.columns,
                to_text(full_shape(mask, sizes)));
    report.set("shape", full_shape(mask, sizes));
    report.set("block", Shape{options.block.rows, options.block.columns});
    report.set("tiles", total);
    const auto add = [&](const std::string& name, std::int64_t count, std::string_view remark = "") {
      report.line(name, "{} ({}){}", count, percent(share(count, total)), remark);
      report.set(name, count);
    };
    const std::int64_t partial = count_of(Block::partial, mask, sizes), full = count_of(Block::full, mask, sizes);
    add("empty", total - partial - full);
    add("partial", partial);
    add("full", full);
    add("evaluated", mask.evaluated * copies_of(mask, sizes), " pair by pair; proofs decided the rest");
    return report;
  });
}

}  // namespace masklc
