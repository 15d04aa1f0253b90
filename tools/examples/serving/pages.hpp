// Who holds each page of the pool, and which pages hold the prompts that many requests begin with.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "../support/numbers.hpp"

namespace example {

class Pages {
 public:
  static constexpr int size = 16;
  static constexpr std::int32_t freed = -1;
  static int needed_for(int tokens) { return (tokens + size - 1) / size; }

  explicit Pages(int count) : free_(shuffled_pages(count)), holders_(count) {}

  std::int32_t take() {
    const std::int32_t page = free_.back();
    free_.pop_back();
    holders_[page] = 1;
    return page;
  }

  void release(std::int32_t& page) {
    if (page != freed && --holders_[page] == 0) free_.push_back(page);
    page = freed;
  }

  /// As much of that system prompt as some request has computed, with one more holder.
  std::vector<std::int32_t> share(int system_prompt) {
    for (const std::int32_t page : cached_[system_prompt]) ++holders_[page];
    return cached_[system_prompt];
  }

  /// Keeps for later requests what the cache lacks of the first `complete` pages.
  void remember(int system_prompt, const std::vector<std::int32_t>& pages, int complete) {
    std::vector<std::int32_t>& cached = cached_[system_prompt];
    while (std::ssize(cached) < complete) ++holders_[cached.emplace_back(pages[cached.size()])];
  }

 private:
  std::vector<std::int32_t> free_;
  std::vector<int> holders_;
  std::map<int, std::vector<std::int32_t>> cached_;
};

}  // namespace example
