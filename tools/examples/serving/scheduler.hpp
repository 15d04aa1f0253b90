// Continuous batching: which requests run, which pages they hold, and which of their tokens a step computes. All that
// it knows of the mask is what MaskL has proved.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "maskl/properties.hpp"
#include "pages.hpp"

namespace example {

struct Sizes {
  int slots;         ///< Sequences at once.
  int token_budget;  ///< Queries in one step.
  int max_len;       ///< Tokens in one sequence.
  int pages;         ///< In the pool.

  static constexpr int system_prompts = 2;
  int system_tokens() const { return max_len / 2; }
};

struct Request {
  int id = 0;
  int system_prompt = 0;  ///< Which of them it begins with.
  int prompt = 0;         ///< Tokens, that and the padding included.
  int length = 0;         ///< The prompt and the reply.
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
  struct Counts {
    int finished = 0, shared_pages = 0, freed_pages = 0;
  };

  Scheduler(const Sizes& sizes, const maskl::MaskProperties& mask)
      : sizes_(sizes),
        mask_(mask),
        pages_(sizes.pages),
        unpromised_(sizes.pages - Sizes::system_prompts * Pages::needed_for(sizes.system_tokens())) {}

  const std::vector<Sequence>& running() const { return running_; }
  int requests() const { return static_cast<int>(running_.size() + waiting_.size()); }
  const Counts& counts() const { return counts_; }
  bool shares_prefixes() const { return !mask_.looks_ahead && !mask_.varies_by_sequence && !mask_.reads_lengths; }

  void submit(Request request) { waiting_.push_back(std::move(request)); }

  /// Every decoding sequence gets its one token, and prompts share what is left of the budget.
  void next_step() {
    for (Sequence& sequence : running_) finish_step(sequence);
    std::erase_if(running_, [](const Sequence& sequence) { return sequence.end == sequence.request.length; });
    while (std::ssize(running_) < sizes_.slots && can_admit()) admit();
    int budget = sizes_.token_budget;
    for (Sequence& sequence : running_) {
      if (sequence.is_decoding()) budget -= extend(sequence, sequence.begin + 1);
    }
    for (Sequence& sequence : running_) {
      if (!sequence.is_decoding()) budget -= extend(sequence, end_of_chunk(sequence, budget));
    }
  }

 private:
  /// A request waits until the pool can hold all of it, so that none is ever evicted.
  bool can_admit() const { return !waiting_.empty() && Pages::needed_for(waiting_.front().length) <= unpromised_; }

  void admit() {
    Sequence& sequence = running_.emplace_back(Sequence{std::move(waiting_.front())});
    waiting_.pop_front();
    unpromised_ -= Pages::needed_for(sequence.request.length);
    // MaskL is told nothing of this. Its plan finds the shared pages in the table.
    sequence.pages = pages_.share(sequence.request.system_prompt);
    sequence.begin = sequence.end = static_cast<int>(sequence.pages.size()) * Pages::size;
    counts_.shared_pages += static_cast<int>(sequence.pages.size());
  }

  void finish_step(Sequence& sequence) {
    sequence.begin = sequence.end;
    if (shares_prefixes()) {
      pages_.remember(sequence.request.system_prompt, sequence.pages,
                      std::min(sequence.end, sizes_.system_tokens()) / Pages::size);
    }
    if (sequence.end < sequence.request.length) return free_what_is_behind(sequence);
    for (std::int32_t& page : sequence.pages) pages_.release(page);
    unpromised_ += Pages::needed_for(sequence.request.length);
    ++counts_.finished;
  }

  /// No query from `begin` on keeps a key with sink_keys <= kv <= begin - window.
  void free_what_is_behind(Sequence& sequence) {
    if (!mask_.window) return;
    const std::int64_t end = (sequence.begin - *mask_.window + 1) / Pages::size;
    for (int entry = Pages::needed_for(static_cast<int>(mask_.sink_keys)); entry < end; ++entry) {
      counts_.freed_pages += sequence.pages[entry] != Pages::freed ? 1 : 0;
      pages_.release(sequence.pages[entry]);
    }
  }

  /// An image's tokens see each other, and so may the sinks, so no chunk ends inside either.
  int end_of_chunk(const Sequence& sequence, int budget) const {
    const std::vector<std::int32_t>& image = sequence.request.image;
    int end = std::min(sequence.begin + budget, sequence.request.prompt);
    while (end > sequence.begin && (end < mask_.sink_keys || (image[end] != 0 && image[end] == image[end - 1]))) --end;
    return end;
  }

  /// Returns how many tokens it added.
  int extend(Sequence& sequence, int end) {
    sequence.end = end;
    while (std::ssize(sequence.pages) < Pages::needed_for(end)) sequence.pages.push_back(pages_.take());
    return end - sequence.begin;
  }

  Sizes sizes_;
  maskl::MaskProperties mask_;
  Pages pages_;
  std::vector<Sequence> running_;
  std::deque<Request> waiting_;
  int unpromised_;
  Counts counts_;
};

}  // namespace example
