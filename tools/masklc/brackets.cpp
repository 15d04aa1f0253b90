// Nested lists of numbers. The brackets give the shape, so line breaks mean nothing.
#include <algorithm>

#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

constexpr std::string_view openers = "[({", closers = "])}";

class ListReader {
 public:
  ListReader(std::string_view text, std::string_view origin) : rest_(text), origin_(origin) {}

  std::optional<Numbers> read() {
    const bool is_call = skip("array(") || skip("np.array(") || skip("tensor(") || skip("torch.tensor(");
    if (!at_any(openers)) return std::nullopt;
    std::vector<Numbers> lists{list(1)};
    if (is_call) return std::move(lists[0]);  // what follows is a dtype or a device
    while (skip(",") || skip(";") || !rest_.empty()) {
      if (at_any(openers)) {
        lists.push_back(list(1));
      } else if (!rest_.empty()) {
        fail("{}, line {}: unexpected '{}' after the list", origin_, line_, rest_.substr(0, rest_.find('\n')));
      }
    }
    return lists.size() == 1 ? std::move(lists[0]) : stacked(lists);
  }

 private:
  void skip_blanks() {
    while (!rest_.empty()) {
      const bool is_comment = rest_.starts_with('#') || rest_.starts_with("//");
      if (!is_comment && std::string_view(" \t\n").find(rest_[0]) == std::string_view::npos) return;
      line_ += rest_[0] == '\n' ? 1 : 0;
      rest_.remove_prefix(is_comment ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
  }

  bool at_any(std::string_view marks) {
    skip_blanks();
    return !rest_.empty() && marks.find(rest_[0]) != std::string_view::npos;
  }

  bool skip(std::string_view mark) {
    skip_blanks();
    if (!rest_.starts_with(mark)) return false;
    rest_.remove_prefix(mark.size());
    return true;
  }

  Numbers item(int depth) {
    if (at_any(openers)) return list(depth + 1);
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t\n#,;[](){}"));
    if (rest_.empty() || at_any(closers)) fail("{}, line {}: the brackets do not match", origin_, line_);
    rest_.remove_prefix(word.size());
    return {{}, {number_in(trimmed(word, "\"'"), origin_, line_)}};
  }

  /// Semicolons end rows, as in MATLAB, unless they are the only separator.
  Numbers list(int depth) {
    if (depth > maskl::Tensor::max_rank) too_deep();
    const std::string_view closer = closers.substr(openers.find(rest_[0]), 1);
    rest_.remove_prefix(1);
    std::vector<Numbers> rows, items;
    while (!skip(closer)) {
      items.push_back(item(depth));
      if (!skip(",") && skip(";")) end_row(rows, items);
    }
    if (rows.empty()) return stacked(items);
    if (!items.empty()) end_row(rows, items);
    Numbers table = stacked(rows);
    if (table.shape[1] == 1) table.shape.erase(table.shape.begin() + 1);
    return table;
  }

  void end_row(std::vector<Numbers>& rows, std::vector<Numbers>& items) const {
    rows.push_back(stacked(items));
    items.clear();
  }

  Numbers stacked(const std::vector<Numbers>& items) const {
    Numbers all{items.empty() ? Shape{} : items[0].shape};
    for (const Numbers& one : items) {
      if (one.shape != all.shape) {
        fail("{}, line {}: the list mixes entries of shapes {} and {}; pad them to one length", origin_, line_,
             to_text(all.shape), to_text(one.shape));
      }
      all.values.insert(all.values.end(), one.values.begin(), one.values.end());
    }
    all.shape.insert(all.shape.begin(), std::ssize(items));
    if (all.shape.size() > maskl::Tensor::max_rank) too_deep();
    return all;
  }

  [[noreturn]] void too_deep() const { fail("{}: a tensor has at most {} axes", origin_, maskl::Tensor::max_rank); }

  std::string_view rest_, origin_;
  std::int64_t line_ = 1;
};

}  // namespace

std::optional<Numbers> parse_brackets(std::string_view text, std::string_view origin) {
  return ListReader(text, origin).read();
}

}  // namespace masklc
