#include "runtime/faults.hpp"

#include <map>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/fork.hpp"

namespace maskl::runtime {
namespace {

using abi::Cause;

struct Subjects {
  Mutex mutex;
  std::map<std::string, abi::u32> numbers;
  std::vector<std::string> names{"a parameter"};
};

/// Never destroyed, since other threads may still be running when the process exits.
Subjects& subjects() {
  static auto& all = *new Subjects;
  return all;
}

std::string name_of_parameter(abi::u32 subject) {
  const std::scoped_lock lock(subjects().mutex);
  return subjects().names[subject < subjects().names.size() ? subject : 0];
}

std::string account_of(const abi::Fault& fault) {
  const char* side = fault.subject == 0 ? "q" : "kv";
  const char* tokens = fault.subject == 0 ? "queries" : "keys";
  const char* tensor = fault.subject == 0 ? "q" : "k";
  const int b = fault.sequence;
  switch (fault.cause) {
    case Cause::none: break;
    case Cause::starts_decrease: return fmt::format("cu_seqlens_{} decreases at sequence {}", side, b);
    case Cause::starts_overrun:
      return fmt::format("cu_seqlens_{} puts sequence {} outside the tokens of {}", side, b, tensor);
    case Cause::negative_length: return fmt::format("{}_lens is negative for sequence {}", side, b);
    case Cause::past_room:
      return fmt::format("{}_lens gives sequence {} more {} than it has room for in {}{}", side, b, tokens, tensor,
                         fault.subject == 0 ? "" : " or the page_table");
    case Cause::past_bound: return fmt::format("sequence {} has more {} than max_{}_len", b, tokens, side);
    case Cause::offset_past_limit:
      return fmt::format("{}_offset puts the positions of sequence {} outside +-2^30", side, b);
    case Cause::offset_missing:
      return fmt::format("sequence {} has different numbers of queries and keys, and no q_offset", b);
    case Cause::bad_page:
      return fmt::format("the page_table gives sequence {} a page that k lacks, for a key that the mask keeps", b);
    case Cause::bad_read:
      return fmt::format("a read of {} is out of range in sequence {}, and affects the result",
                         name_of_parameter(fault.subject), b);
    case Cause::row_decreases:
      return fmt::format("segment needs a row that does not decrease, but that of {} does in sequence {}",
                         name_of_parameter(fault.subject), b);
    case Cause::stale_plan:
      return "the plan is stale: a length, an offset or a parameter of the mask was changed after it was made";
    case Cause::foreign_plan:
      return "the plan's memory was since overwritten, or planned again with other shapes, bounds or host scalars, "
             "or for a larger batch";
  }
  return "there is no fault";
}

ErrorCode code_of(Cause cause) {
  if (cause == Cause::bad_read || cause == Cause::row_decreases) return ErrorCode::bad_read;
  return cause == Cause::offset_past_limit ? ErrorCode::limit : ErrorCode::argument;
}

}  // namespace

const char* advice_for(Cause cause) {
  if (cause == Cause::offset_missing) {
    return "; pass q_offset=\"end\" (align_end, --q-offset end) to line up the last query with the last key, as in "
           "decoding, or q_offset=0 to line up the first ones";
  }
  if (cause == Cause::bad_read) return "; bind a larger tensor, or guard the read, as in 'kv < len(t) && t[kv]'";
  if (cause == Cause::stale_plan) return "; call the plan's update() first";
  if (cause == Cause::foreign_plan) return "; a graph needs a plan for the same arguments that it was captured with";
  return "";
}

abi::u32 subject_for(const std::string& name) {
  Subjects& all = subjects();
  const std::scoped_lock lock(all.mutex);
  if (const auto known = all.numbers.find(name); known != all.numbers.end()) return known->second;
  if (all.names.size() == std::size_t{1} << abi::subject_bits) return 0;
  all.names.push_back(name);
  return all.numbers[name] = static_cast<abi::u32>(all.names.size() - 1);
}

void raise(const abi::Fault& fault, const std::string& detail) {
  fail(code_of(fault.cause), "{}{}{}", account_of(fault), detail, advice_for(fault.cause));
}

abi::Report Mailbox::open(Device device, std::unique_ptr<Word> (*take)()) {
  const abi::Report report = word_.get(take).report;
  const std::uint64_t bit = std::uint64_t{1} << device.index % 64;
  if ((reporters() & bit) == 0) reporters_ |= bit;
  return report;
}

void Mailbox::raise_pending() {
  if (!word_.is_made()) return;
  const Word& word = word_.get([] { return nullptr; });
  const std::atomic_ref<abi::u64> shared(*word.on_host);
  if (shared.load(std::memory_order_relaxed) == 0) return;
  const abi::Fault fault = abi::fault_of(shared.exchange(0), word.report.owner);
  if (fault.cause != Cause::none) raise(fault, " (an earlier call on the GPU found this, and gave rows of NaN)");
}

}  // namespace maskl::runtime
