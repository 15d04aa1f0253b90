#include "sizes.hpp"

#include <algorithm>
#include <numeric>

#include "failure.hpp"
#include "program.hpp"

namespace masklc {
namespace {

std::int64_t length_of(const Side& side, std::int64_t longest, std::int64_t sequence) {
  return side.lengths.empty() ? longest : side.lengths[sequence];
}

std::int64_t sum_before(const Side& side, std::int64_t longest, std::int64_t sequence) {
  if (side.lengths.empty()) return longest * sequence;
  return std::accumulate(side.lengths.begin(), side.lengths.begin() + sequence, std::int64_t{0});
}

std::vector<std::int64_t> lengths_from(const std::string& own, const std::string& flag, const Options& options) {
  return own.empty() ? parse_lengths(options.lens, "--lens", options) : parse_lengths(own, flag, options);
}

void choose_layouts(const Options& options, Sizes& sizes) {
  sizes.keys.layout = options.layout.value_or(options.page_size ? Layout::paged : Layout::contiguous);
  if (options.page_size && sizes.keys.layout != Layout::paged) fail<UsageError>("--page-size goes with --layout paged");
  sizes.keys.page_size = options.page_size.value_or(sizes.keys.page_size);
  const bool is_engine_step = sizes.keys.layout == Layout::paged && !sizes.queries.lengths.empty();
  const bool packs = is_engine_step || sizes.keys.layout == Layout::packed;
  sizes.queries.layout = options.q_layout.value_or(packs ? Layout::packed : Layout::contiguous);
}

}  // namespace

Shape Sizes::lse() const {
  Shape shape = q();
  shape.pop_back();
  return shape;
}

Extent Sizes::lengths(std::int64_t sequence) const {
  return {length_of(queries, q_len, sequence), length_of(keys, kv_len, sequence)};
}

Extent Sizes::tokens_before(std::int64_t sequence) const {
  return {sum_before(queries, q_len, sequence), sum_before(keys, kv_len, sequence)};
}

Shape Sizes::shape_of(const Side& side, std::int64_t longest, std::int64_t head_count, std::int64_t dim) const {
  if (side.layout == Layout::contiguous) return {batch, head_count, longest, dim};
  if (side.layout == Layout::packed) return {sum_before(side, longest, batch), head_count, dim};
  std::int64_t pages = 0;
  for (std::int64_t sequence = 0; sequence < batch; ++sequence) pages += pages_for(length_of(side, longest, sequence));
  return {pages, head_count, side.page_size, dim};
}

Sizes sizes_of(const Options& options, std::optional<std::int64_t> default_length) {
  Sizes sizes{.queries = {.lengths = lengths_from(options.q_lens, "--q-lens", options)},
              .keys = {.lengths = lengths_from(options.kv_lens, "--kv-lens", options)}};
  const std::int64_t listed = std::max(std::ssize(sizes.queries.lengths), std::ssize(sizes.keys.lengths));
  sizes.batch = options.batch.value_or(std::max(listed, sizes.batch));
  const auto longest = [&](const Side& side, const std::optional<std::int64_t>& own) {
    const std::optional<std::int64_t> given = own ? own : options.len;
    if (side.lengths.empty()) {
      if (given) return *given;
      if (listed > 0) fail<UsageError>("only one side's lengths are listed; give the other's too, or --lens for both");
      if (default_length && !options.q_len && !options.kv_len) return *default_length;
      fail<UsageError>("give --len, or both --q-len and --kv-len");
    }
    if (std::ssize(side.lengths) != sizes.batch) {
      fail("{} lengths are given, but the batch has {} sequences", side.lengths.size(), sizes.batch);
    }
    const std::int64_t found = std::ranges::max(side.lengths);
    if (given && found > *given) fail("a sequence has {} tokens, but the flags leave room for {}", found, *given);
    return given.value_or(found);
  };
  sizes.q_len = longest(sizes.queries, options.q_len);
  sizes.kv_len = longest(sizes.keys, options.kv_len);
  sizes.heads = options.heads.value_or(options.kv_heads.value_or(sizes.heads));
  sizes.kv_heads = options.kv_heads.value_or(sizes.heads);
  sizes.head_dim = options.head_dim.value_or(sizes.head_dim);
  sizes.value_dim = options.value_dim.value_or(sizes.head_dim);
  if (sizes.heads % sizes.kv_heads != 0) {
    fail<UsageError>("--heads ({}) must be a multiple of --kv-heads ({})", sizes.heads, sizes.kv_heads);
  }
  choose_layouts(options, sizes);
  return sizes;
}

}  // namespace masklc
