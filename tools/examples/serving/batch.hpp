// What tells attention of a step: lengths, pages and the mask's tables. Every buffer has room for all slots.
#pragma once

#include <algorithm>
#include <vector>

#include "scheduler.hpp"

namespace example {

class Batch {
 public:
  Batch(const maskl::Attention& attention, const Sizes& sizes, const DeviceStream& stream)
      : used_(attention.parameters()),
        sizes_(sizes),
        cu_seqlens_q_(stream, std::vector<std::int32_t>(sizes.slots + 1)),
        kv_lens_(stream, std::vector<std::int32_t>(sizes.slots)),
        page_table_(stream, std::vector<std::int32_t>(sizes.slots * Pages::needed_for(sizes.max_len), Pages::freed)),
        padding_(stream, kv_lens_.host),
        doc_(stream, std::vector<std::int32_t>(sizes.slots * sizes.max_len)),
        image_(stream, doc_.host),
        described_(sizes.slots, -1) {}

  /// The slots past those that run are idle.
  void describe(const std::vector<Sequence>& running) {
    std::vector<std::int32_t>& starts = cu_seqlens_q_.host;
    for (int b = 0; b < std::ssize(running); ++b) {
      const Sequence& sequence = running[b];
      starts[b + 1] = starts[b] + sequence.end - sequence.begin;
      kv_lens_.host[b] = sequence.end;
      std::ranges::copy(sequence.pages, &page_table_.host[b * Pages::needed_for(sizes_.max_len)]);
      if (described_[b] != sequence.request.id) describe_request(b, sequence.request);
    }
    std::fill(starts.begin() + std::ssize(running) + 1, starts.end(), starts[running.size()]);
    for (const Ints* array : {&cu_seqlens_q_, &kv_lens_, &page_table_}) array->upload();
  }

  int tokens() const { return cu_seqlens_q_.host.back(); }
  int queries_of(int b) const { return cu_seqlens_q_.host[b + 1] - cu_seqlens_q_.host[b]; }

  /// For the first so many slots, without q, k and v. The mask's tables are always whole.
  maskl::Inputs inputs(Copy copy, std::int64_t slots) const {
    maskl::Inputs in{.q_offset = maskl::align_end,
                     .cu_seqlens_q = cu_seqlens_q_.view(copy, {slots + 1}),
                     .kv_lens = kv_lens_.view(copy, {slots}),
                     .page_table = page_table_.view(copy, {slots, Pages::needed_for(sizes_.max_len)})};
    const maskl::Params offered{{"padding", padding_.list(copy)},
                                {"doc", doc_.view(copy, {sizes_.slots, sizes_.max_len})},
                                {"image", image_.view(copy, {sizes_.slots, sizes_.max_len})}};
    for (const maskl::Param& param : offered) {
      const auto is_it = [&](const maskl::Parameter& used) { return used.type.name == param.name; };
      if (std::ranges::any_of(used_, is_it)) in.params.push_back(param);
    }
    return in;
  }

 private:
  void describe_request(int b, const Request& request) {
    described_[b] = request.id;
    padding_.host[b] = request.padding;
    padding_.upload(b, 1);
    const std::int64_t row = std::int64_t{b} * sizes_.max_len;
    std::ranges::copy(request.doc, doc_.host.begin() + row);
    std::ranges::copy(request.image, image_.host.begin() + row);
    doc_.upload(row, request.length);
    image_.upload(row, request.length);
  }

  std::vector<maskl::Parameter> used_;
  Sizes sizes_;
  Ints cu_seqlens_q_, kv_lens_, page_table_;
  Ints padding_, doc_, image_;
  std::vector<int> described_;  ///< The request whose tables each slot holds.
};

}  // namespace example
