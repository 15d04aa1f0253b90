// Continuous batching: which requests hold a slot, which pages they own, and which of their tokens a step computes.
// Nothing here touches MaskL or a device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "../support/numbers.hpp"

namespace example {

struct Sizes {
  int slots;         ///< Sequences at once.
  int token_budget;  ///< Queries in one step.
  int max_len;       ///< Tokens in one sequence.
  int pages;         ///< In the pool.
  int heads, kv_heads, dim, layers;

  static constexpr int page_size = 16;
  static int pages_for(int tokens) { return (tokens + page_size - 1) / page_size; }
};

struct Request {
  int prompt = 0;  ///< Tokens, the padding included.
  int length = 0;  ///< The prompt and the reply.
  int padding = 0;
  std::vector<std::int32_t> doc{}, image{};  ///< For each token. Text has the image id 0.
};

struct Sequence {
  Request request;
  int begin = 0, end = 0;  ///< The tokens of this step. Those before them are in the cache.
  std::vector<std::int32_t> pages{};

  bool is_decoding() const { return begin >= request.prompt; }
};

class Scheduler {
 public:
  explicit Scheduler(const Sizes& sizes)
      : sizes_(sizes), slots_(sizes.slots), free_pages_(shuffled_pages(sizes.pages)), unpromised_(sizes.pages) {}

  const std::vector<std::optional<Sequence>>& slots() const { return slots_; }
  int finished() const { return finished_; }

  void submit(Request request) { waiting_.push_back(std::move(request)); }

  /// Every decoding sequence gets its one token, and prompts share what is left of the budget.
  void next_step() {
    int budget = sizes_.token_budget;
    for (std::optional<Sequence>& slot : slots_) {
      if (slot && slot->end == slot->request.length) retire(slot);
      if (!slot) admit(slot);
      if (!slot) continue;
      slot->begin = slot->end;
      if (slot->is_decoding()) budget -= extend(*slot, slot->begin + 1);
    }
    for (std::optional<Sequence>& slot : slots_) {
      if (slot && !slot->is_decoding()) budget -= extend(*slot, end_of_chunk(*slot, budget));
    }
  }

 private:
  /// A request waits until the pool can hold all of it, so that none is ever evicted.
  void admit(std::optional<Sequence>& slot) {
    if (waiting_.empty() || Sizes::pages_for(waiting_.front().length) > unpromised_) return;
    unpromised_ -= Sizes::pages_for(waiting_.front().length);
    slot = Sequence{std::move(waiting_.front())};
    waiting_.pop_front();
  }

  void retire(std::optional<Sequence>& slot) {
    free_pages_.insert(free_pages_.end(), slot->pages.begin(), slot->pages.end());
    unpromised_ += Sizes::pages_for(slot->request.length);
    slot.reset();
    ++finished_;
  }

  /// An image's tokens see each other, so no chunk ends inside one.
  static int end_of_chunk(const Sequence& sequence, int budget) {
    const std::vector<std::int32_t>& image = sequence.request.image;
    int end = std::min(sequence.begin + budget, sequence.request.prompt);
    while (end > sequence.begin && image[end] != 0 && image[end] == image[end - 1]) --end;
    return end;
  }

  /// Returns how many tokens it added.
  int extend(Sequence& sequence, int end) {
    sequence.end = end;
    while (std::ssize(sequence.pages) < Sizes::pages_for(end)) {
      sequence.pages.push_back(free_pages_.back());
      free_pages_.pop_back();
    }
    return end - sequence.begin;
  }

  Sizes sizes_;
  std::vector<std::optional<Sequence>> slots_;
  std::deque<Request> waiting_;
  std::vector<std::int32_t> free_pages_;
  int unpromised_;
  int finished_ = 0;
};

}  // namespace example
