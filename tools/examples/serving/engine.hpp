// The attention of a serving engine. Every buffer is made once and never moves, and a step changes only contents.
// Random numbers stand in for the rest of the model.
#pragma once

#include <optional>
#include <vector>

#include "../support/numbers.hpp"
#include "scheduler.hpp"

namespace example {

class Engine {
 public:
  using Slots = std::vector<std::optional<Sequence>>;

  Engine(maskl::Attention attention, const Sizes& sizes, Device device)
      : attention_(std::move(attention)),
        sizes_(sizes),
        stream_(device),
        pool_(stream_, std::vector<Bf16>(sizes.pages * Sizes::page_size * token_elements(), not_a_number)),
        q_(stream_, std::vector<Bf16>(sizes.layers * sizes.token_budget * query_elements())),
        out_(stream_, q_.host),
        cu_seqlens_q_(stream_, std::vector<std::int32_t>(sizes.slots + 1)),
        kv_lens_(stream_, std::vector<std::int32_t>(sizes.slots)),
        page_table_(stream_, std::vector<std::int32_t>(sizes.slots * Sizes::pages_for(sizes.max_len), -1)),
        padding_(stream_, kv_lens_.host),
        doc_(stream_, std::vector<std::int32_t>(sizes.slots * sizes.max_len)),
        image_(stream_, doc_.host),
        mixed_(make_pass(sizes.token_budget)),
        decoding_(make_pass(1)),
        graph_(stream_, [this] { run(decoding_); }) {
    stream_.synchronize();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Returns whether the step held no prompt, and so was replayed from the graph.
  bool step(const Slots& slots) {
    bool only_decoding = true;
    for (int b = 0; b < sizes_.slots; ++b) {
      const std::optional<Sequence>& slot = slots[b];
      cu_seqlens_q_.host[b + 1] = cu_seqlens_q_.host[b] + (slot ? slot->end - slot->begin : 0);
      kv_lens_.host[b] = slot ? slot->end : 0;
      if (!slot || slot->end == slot->begin) continue;
      if (slot->begin == 0) describe_request(b, slot->request);
      append_to_cache(b, *slot);
      only_decoding = only_decoding && slot->is_decoding();
    }
    cu_seqlens_q_.upload();
    kv_lens_.upload();
    page_table_.upload();
    for (int layer = 0; layer < sizes_.layers; ++layer) {
      produce(q_, layer * sizes_.token_budget * query_elements(), cu_seqlens_q_.host.back() * query_elements());
    }

    if (only_decoding) {
      graph_.replay(stream_.handle());
    } else {
      run(mixed_);
    }
    stream_.synchronize();  // where an engine would read its sampled tokens
    return only_decoding;
  }

  /// The last step's largest error in one layer, over the first and the last row of each sequence.
  double worst_error(int layer) {
    out_.download();
    const maskl::Inputs host = inputs(Copy::host, layer, sizes_.token_budget);
    const Tensor out = tokens_of(out_, Copy::host, layer, sizes_.token_budget);
    double worst = 0;
    for (int b = 0; b < sizes_.slots; ++b) {
      const int rows = cu_seqlens_q_.host[b + 1] - cu_seqlens_q_.host[b];
      if (rows > 0) worst = std::max(worst, row_error(attention_, host, out, b, 0));
      if (rows > 1) worst = std::max(worst, row_error(attention_, host, out, b, rows - 1));
    }
    return worst;
  }

 private:
  /// What the pool starts with, to show that memory past a sequence's end never matters.
  static constexpr Bf16 not_a_number = 0x7fc0;

  /// The calls of one kind of step. All layers share one plan and one scratch space.
  struct Pass {
    std::vector<maskl::Inputs> inputs;
    std::vector<maskl::Outputs> outputs;
    Buffer plan_memory, scratch;
    maskl::Plan plan;
  };

  Pass make_pass(int max_q_len) const {
    std::vector<maskl::Inputs> in;
    std::vector<maskl::Outputs> out;
    for (int layer = 0; layer < sizes_.layers; ++layer) {
      in.push_back(inputs(Copy::device, layer, max_q_len));
      out.push_back({.out = tokens_of(out_, Copy::device, layer, max_q_len)});
    }
    attention_.prepare(maskl::signature_of(in[0]));
    const Buffer plan_memory(stream_.device(), attention_.plan_bytes(in[0]));
    const Buffer scratch(stream_.device(), attention_.workspace_bytes(in[0]));
    return {in, out, plan_memory, scratch,
            attention_.plan(in[0], {.stream = stream_.handle(), .workspace = plan_memory.workspace()})};
  }

  void run(Pass& pass) const {
    const maskl::RunOptions options{.stream = stream_.handle(), .workspace = pass.scratch.workspace()};
    pass.plan.update({.stream = stream_.handle()});
    for (int layer = 0; layer < sizes_.layers; ++layer) {
      attention_.forward(pass.plan, pass.inputs[layer], pass.outputs[layer], options);
    }
  }

  maskl::Inputs inputs(Copy copy, int layer, int max_q_len) const {
    maskl::Inputs in{.q = tokens_of(q_, copy, layer, max_q_len),
                     .k = cache_of(copy, 2 * layer),
                     .v = cache_of(copy, 2 * layer + 1),
                     .q_offset = maskl::align_end,
                     .cu_seqlens_q = cu_seqlens_q_.list(copy),
                     .kv_lens = kv_lens_.list(copy),
                     .max_q_len = max_q_len,
                     .page_table = page_table_.view(copy, {sizes_.slots, Sizes::pages_for(sizes_.max_len)})};
    const maskl::Params offered{{"padding", padding_.list(copy)},
                                {"doc", doc_.view(copy, {sizes_.slots, sizes_.max_len})},
                                {"image", image_.view(copy, {sizes_.slots, sizes_.max_len})}};
    for (const maskl::Param& param : offered) {
      const auto is_it = [&](const maskl::Parameter& used) { return used.type.name == param.name; };
      if (std::ranges::any_of(attention_.parameters(), is_it)) in.params.push_back(param);
    }
    return in;
  }

  /// [tokens, heads, dim], with room for the most tokens that such a step can have.
  Tensor tokens_of(const Bf16s& array, Copy copy, int layer, int max_q_len) const {
    return array.view(copy, {std::min(sizes_.slots * max_q_len, sizes_.token_budget), sizes_.heads, sizes_.dim}, {},
                      layer * sizes_.token_budget * query_elements());
  }

  /// The pool is [pages, page size, each layer's k and v, kv_heads, dim]. Strides pick one of those out.
  Tensor cache_of(Copy copy, int index) const {
    return pool_.view(copy, {sizes_.pages, sizes_.kv_heads, Sizes::page_size, sizes_.dim},
                      {Sizes::page_size * token_elements(), sizes_.dim, token_elements(), 1},
                      std::int64_t{index} * sizes_.kv_heads * sizes_.dim);
  }

  void describe_request(int b, const Request& request) {
    padding_.host[b] = request.padding;
    padding_.upload(b, 1);
    const std::int64_t row = std::int64_t{b} * sizes_.max_len;
    std::ranges::copy(request.doc, doc_.host.begin() + row);
    std::ranges::copy(request.image, image_.host.begin() + row);
    doc_.upload(row, request.length);
    image_.upload(row, request.length);
  }

  void append_to_cache(int b, const Sequence& sequence) {
    std::ranges::copy(sequence.pages, &page_table_.host[b * Sizes::pages_for(sizes_.max_len)]);
    for (int token = sequence.begin; token < sequence.end;) {
      const int in_page = token % Sizes::page_size;
      const int count = std::min(Sizes::page_size - in_page, sequence.end - token);
      produce(pool_, (sequence.pages[token / Sizes::page_size] * Sizes::page_size + in_page) * token_elements(),
              count * token_elements());
      token += count;
    }
  }

  void produce(Bf16s& array, std::int64_t first, std::int64_t count) {
    noise_.fill(std::span(array.host).subspan(first, count));
    array.upload(first, count);
  }

  std::int64_t query_elements() const { return std::int64_t{sizes_.heads} * sizes_.dim; }
  std::int64_t token_elements() const { return std::int64_t{2} * sizes_.layers * sizes_.kv_heads * sizes_.dim; }

  maskl::Attention attention_;
  Sizes sizes_;
  DeviceStream stream_;
  Noise noise_;
  Bf16s pool_, q_, out_;
  Ints cu_seqlens_q_, kv_lens_, page_table_;
  Ints padding_, doc_, image_;
  Pass mixed_, decoding_;
  DeviceGraph graph_;
};

}  // namespace example
