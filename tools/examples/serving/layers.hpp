// A model's layers of one kind, with their cache and their one plan. Every buffer is made once and never moves. Random
// numbers stand in for the rest of the model.
#pragma once

#include <vector>

#include "batch.hpp"
#include "maskl/capacity.hpp"

namespace example {

struct LayerKind {
  int layers, heads, kv_heads, dim, value_dim;
  bool is_latent;  ///< MLA: a token's value is the front of its key.
};

class Layers {
 public:
  Layers(const maskl::Attention& attention, const LayerKind& kind, const Sizes& sizes, const Batch& batch,
         const DeviceStream& stream)
      : attention_(attention),
        kind_(kind),
        sizes_(sizes),
        batch_(batch),
        stream_(stream),
        pool_(stream, std::vector<Bf16>(sizes.pages * Pages::size * token_elements(), not_a_number)),
        q_(stream, std::vector<Bf16>(kind.layers * sizes.token_budget * kind.heads * kind.dim)),
        out_(stream, q_.host),
        plan_memory_(stream.device(), maskl::plan_bytes_for(attention, capacity())),
        scratch_(stream.device(), maskl::workspace_bytes_for(attention, capacity())),
        plan_(maskl::plan_for(attention, capacity(), {.workspace = plan_memory_.workspace()})) {
    attention_.prepare(maskl::signature_of(inputs(Copy::device, 0, sizes.slots, sizes.token_budget)));
  }

  /// Writes the step's keys, values and queries, and plans for exactly its sequences.
  void begin_step(const std::vector<Sequence>& running) {
    for (const Sequence& sequence : running) append_to_cache(sequence);
    for (int layer = 0; layer < kind_.layers; ++layer)
      produce(q_, first_of(layer), std::int64_t{batch_.tokens()} * kind_.heads * kind_.dim);
    plan_.update(batch_.inputs(Copy::device, std::ssize(running)), {.stream = stream_.handle()});
  }

  /// For any sizes that hold the step.
  void attend(int slots, int tokens, int max_q_len) const {
    for (int layer = 0; layer < kind_.layers; ++layer) {
      maskl::Inputs in = inputs(Copy::device, layer, slots, tokens);
      in.max_q_len = max_q_len;
      attention_.forward(plan_, in, {.out = output(Copy::device, layer, tokens)},
                         {.stream = stream_.handle(), .workspace = scratch_.workspace()});
    }
  }

  /// The last step's largest error in one layer, over the first and the last row of each sequence.
  double worst_error(int turn) {
    out_.download();
    const maskl::Inputs host = inputs(Copy::host, turn % kind_.layers, sizes_.slots, sizes_.token_budget);
    const Tensor out = output(Copy::host, turn % kind_.layers, sizes_.token_budget);
    double worst = 0;
    for (int b = 0; b < sizes_.slots; ++b) {
      const int rows = batch_.queries_of(b);
      if (rows > 0) worst = std::max(worst, row_error(attention_, host, out, b, 0));
      if (rows > 1) worst = std::max(worst, row_error(attention_, host, out, b, rows - 1));
    }
    return worst;
  }

 private:
  /// What the pool starts with, to show that memory past a sequence's end never matters.
  static constexpr Bf16 not_a_number = 0x7fc0;

  maskl::Capacity capacity() const {
    return {.device = stream_.device(),
            .head_dim = kind_.dim,
            .value_dim = kind_.value_dim,
            .heads = kind_.heads,
            .kv_heads = kind_.kv_heads,
            .batch = sizes_.slots,
            .max_q_len = sizes_.token_budget,
            .max_kv_len = sizes_.max_len,
            .q_tokens = sizes_.token_budget,
            .page_size = Pages::size,
            .params = batch_.inputs(Copy::device, 0).params};
  }

  /// The pool is [pages, page size, layers, kv_heads, a key and then its value]. Strides pick those out.
  maskl::Inputs inputs(Copy copy, int layer, int slots, int tokens) const {
    const auto cache = [&](int first_column, int dim) {
      return pool_.view(copy, {sizes_.pages, kind_.kv_heads, Pages::size, dim},
                        {Pages::size * token_elements(), head_elements(), token_elements(), 1},
                        layer * head_elements() * kind_.kv_heads + first_column);
    };
    maskl::Inputs in = batch_.inputs(copy, slots);
    in.q = q_.view(copy, {tokens, kind_.heads, kind_.dim}, {}, first_of(layer));
    in.k = cache(0, kind_.dim);
    in.v = cache(kind_.is_latent ? 0 : kind_.dim, kind_.value_dim);
    return in;
  }

  Tensor output(Copy copy, int layer, int tokens) const {
    return out_.view(copy, {tokens, kind_.heads, kind_.value_dim}, {}, first_of(layer));
  }

  void append_to_cache(const Sequence& sequence) {
    for (int token = sequence.begin; token < sequence.end;) {
      const int in_page = token % Pages::size;
      const int count = std::min(Pages::size - in_page, sequence.end - token);
      produce(pool_, (sequence.pages[token / Pages::size] * Pages::size + in_page) * token_elements(),
              count * token_elements());
      token += count;
    }
  }

  void produce(Bf16s& array, std::int64_t first, std::int64_t count) {
    noise_.fill(std::span(array.host).subspan(first, count));
    array.upload(first, count);
  }

  std::int64_t first_of(int layer) const { return std::int64_t{layer} * sizes_.token_budget * kind_.heads * kind_.dim; }
  std::int64_t head_elements() const { return kind_.dim + (kind_.is_latent ? 0 : kind_.value_dim); }
  std::int64_t token_elements() const { return head_elements() * kind_.layers * kind_.kv_heads; }

  maskl::Attention attention_;
  LayerKind kind_;
  Sizes sizes_;
  const Batch& batch_;
  DeviceStream stream_;
  Noise noise_;
  Bf16s pool_, q_, out_;
  Buffer plan_memory_, scratch_;
  maskl::Plan plan_;
};

}  // namespace example
