// Every mistake in a call is refused before a back end is reached, so these tests need none.
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <new>

#include "maskl/maskl.hpp"
#include "support/catch.hpp"

namespace {
std::atomic<std::int64_t> allocations = 0;
}

__attribute__((visibility("default"))) void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
__attribute__((visibility("default"))) void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}
__attribute__((visibility("default"))) void operator delete(void* data) noexcept { std::free(data); }
__attribute__((visibility("default"))) void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}

namespace maskl::test {
namespace {

/// Each view has room of its own, which holds zeros.
class Views {
 public:
  Tensor operator()(DType dtype, std::initializer_list<std::int64_t> shape,
                    std::initializer_list<std::int64_t> strides = {}) {
    return Tensor::view(rooms_.emplace_back(1024).data(), dtype, Device::cpu(), shape, strides);
  }

 private:
  std::vector<std::vector<double>> rooms_;
};

struct Call {
  Views view;
  Source source{.mask = "causal"};
  Inputs in{.q = view(DType::f32, {2, 4, 5, 8}),
            .k = view(DType::f32, {2, 2, 7, 8}),
            .v = view(DType::f32, {2, 2, 7, 3}),
            .q_offset = 0};
  Outputs outputs{view(DType::f32, {2, 4, 5, 3})};
  RunOptions options{};

  void pack() {
    in = {.q = view(DType::f32, {9, 4, 8}), .k = view(DType::f32, {11, 2, 8}), .v = view(DType::f32, {11, 2, 3})};
    in.cu_seqlens_q = in.cu_seqlens_kv = view(DType::i32, {3});
    outputs.out = view(DType::f32, {9, 4, 3});
  }
  void page() {
    in.page_table = view(DType::i32, {2, 3});
    in.kv_lens = view(DType::i32, {2});
  }
  void read(const char* mask, const Tensor& table) {
    source.mask = mask;
    in.params = {{"t", table}};
  }
};

struct Mistake {
  std::function<void(Call&)> make;
  const char* words;
};

void check_refused(ErrorCode code, const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    Call call;
    mistake.make(call);
    CAPTURE(mistake.words);
    const Error error = error_of([&] { compile(call.source).forward(call.in, call.outputs, call.options); });
    CAPTURE(error.what());
    CHECK(error.code() == code);
    CHECK(mentions(error, mistake.words));
  }
}

}  // namespace

TEST_CASE("tensors that do not fit together are refused with what was expected and what came", "[api]") {
  check_refused(
      ErrorCode::argument,
      {
          {[](Call& c) { c.in.q.rank = 2; }, "'q' must have 4 axes, or 3 when packed; got 2"},
          {[](Call& c) { c.in.q.rank = 9; }, "got 9"},
          {[](Call& c) { c.in.q.shape[2] = -1; }, "got [2, 4, -1, 8]"},
          {[](Call& c) { c.in.q.shape[3] = 0; }, "q's dim must be 1 to"},
          {[](Call& c) { c.in.k.shape[3] = 4; }, "k's dim must be 8"},
          {[](Call& c) { c.in.v.shape[2] = 6; }, "k's shape [2, 2, 7, 8] but for its dim; got [2, 2, 6, 3]"},
          {[](Call& c) { c.in.q.shape[0] = 1; }, "'q' gives 1 sequences and 'k' gives 2"},
          {[](Call& c) { c.in.q.shape[1] = 3; }, "q's 3 heads must be a multiple of k's 2"},
          {[](Call& c) { c.in.q.dtype = DType::f64; }, "'q' must hold bf16, f16, f32 or e4m3; got f64"},
          {[](Call& c) { c.in.k.dtype = DType::f16; }, "'k' must hold f32, e4m3 or e5m2; got f16"},
          {[](Call& c) { c.in.q.dtype = DType::e4m3; }, "'q' holds e4m3, so 'k' must too; got f32"},
          {[](Call& c) { c.in.v.dtype = DType::e4m3; }, "'v' must hold f32; got e4m3"},
          {[](Call& c) { c.in.v.device = Device::cuda(1); }, "'v' must be on the CPU, where q is; it is on cuda:1"},
          {[](Call& c) { c.in.q.device = Device::cuda(-1); }, "index -1"},
          {[](Call& c) { c.in.k.data = nullptr; }, "'k' is f32 [2, 2, 7, 8], but its data is null"},
          {[](Call& c) { c.in.q.data = static_cast<char*>(c.in.q.data) + 2; }, "aligned to 4 bytes"},
          {[](Call& c) { c.in.scale = NAN; }, "scale must be finite"},
          {[](Call& c) { c.in.k_scale = 2.0; }, "k_scale is for e4m3"},
          {[](Call& c) { c.in.q_scale = 2.0; }, "q_scale is for e4m3 queries; got f32"},
          {[](Call& c) { c.in.sinks = c.view(DType::f32, {2}); }, "[heads] = [4]; got [2]"},
          {[](Call& c) { c.options.threads = -2; }, "got -2"},
      });
}

TEST_CASE("outputs must have the right shape, and memory of their own", "[api]") {
  check_refused(ErrorCode::argument,
                {
                    {[](Call& c) { c.outputs.out.shape[3] = 8; }, "[2, 4, 5, 3]; got [2, 4, 5, 8]"},
                    {[](Call& c) { c.outputs.out.dtype = DType::bf16; }, "'out' must hold f32; got bf16"},
                    {[](Call& c) { c.outputs.out.strides[1] = 0; }, "must not overlap"},
                    {[](Call& c) { c.outputs.out.strides[2] = 2; }, "its strides are [60, 15, 2, 1]"},
                    {[](Call& c) { c.outputs.out.data = c.in.q.data; }, "'out' must not share memory with 'q'"},
                    {[](Call& c) { c.outputs.out.data = static_cast<float*>(c.in.v.data) + 83; }, "with 'v'"},
                    {[](Call& c) {
                       c.outputs.lse = c.view(DType::f32, {2, 5, 4});
                     },
                     "[2, 4, 5]; got [2, 5, 4]"},
                    {[](Call& c) {
                       c.outputs.lse = Tensor::view(c.outputs.out.data, DType::f32, {}, {2, 4, 5});
                     },
                     "with 'out'"},
                });
}

TEST_CASE("lengths, offsets and page tables are checked", "[api]") {
  check_refused(
      ErrorCode::argument,
      {
          {[](Call& c) { c.pack(), c.in.cu_seqlens_q.reset(); }, "got [9, 4, 8] without cu_seqlens_q"},
          {[](Call& c) { c.pack(), c.in.cu_seqlens_kv = c.view(DType::i64, {3}); }, "must hold i32; got i64"},
          {[](Call& c) { c.pack(), c.in.cu_seqlens_kv = c.view(DType::i32, {3}, {2}); }, "contiguous"},
          {[](Call& c) { c.pack(), c.in.cu_seqlens_kv = c.view(DType::i32, {4}); }, "'cu_seqlens_kv' gives 3"},
          {[](Call& c) { c.pack(), c.in.cu_seqlens_q = c.view(DType::i32, {0}); }, "batch + 1 entries"},
          {[](Call& c) { c.in.q_lens = c.view(DType::i32, {3}); }, "[batch] = [2]; got [3]"},
          {[](Call& c) { c.in.max_kv_len = -1; }, "max_kv_len must be 0 or more; got -1"},
          {[](Call& c) { c.in.kv_offset = align_end; }, "only q_offset"},
          {[](Call& c) { c.in.q_offset = c.view(DType::i32, {3}); }, "each of the 2 sequences; got the shape [3]"},
          {[](Call& c) { c.in.q_offset = c.view(DType::f32, {}); }, "i32 or i64; got f32"},
          {[](Call& c) { c.page(), c.in.kv_lens.reset(); }, "needs kv_lens"},
          {[](Call& c) {
             c.page(), c.in.page_table = c.view(DType::i64, {2, 3});
           },
           "got i64 [2, 3]"},
          {[](Call& c) { c.page(), c.in.page_table->data = nullptr; }, "its data is null"},
      });
}

TEST_CASE("sizes and positions that overflow are limits", "[api]") {
  check_refused(
      ErrorCode::limit,
      {
          {[](Call& c) { c.in.q_offset = (1 << 30) - 4; }, "q_offset = 1073741820 with 5 tokens"},
          {[](Call& c) { c.in.kv_offset = std::int64_t{-1} << 40; }, "within +-2^30"},
          {[](Call& c) { c.in.q.shape[2] = (1 << 30) + 1; }, "at most 2^30 tokens"},
          {[](Call& c) { c.in.q.shape[0] = std::int64_t{1} << 31; }, "each size of 'q'"},
          {[](Call& c) { c.in.k.strides[2] = std::int64_t{1} << 62; }, "the addresses of 'k' overflow"},
          {[](Call& c) { c.in.q.shape[1] = 1 << 30; }, "batch x heads must fit"},
          {[](Call& c) { c.read("t[0]", c.view(DType::u8, {2}, {std::int64_t{1} << 32})); }, "must fit 32 bits"},
      });
}

TEST_CASE("parameters must be bound, used, and long enough for a bare index", "[api]") {
  check_refused(
      ErrorCode::binding,
      {
          {[](Call& c) { c.source.mask = "window(width)"; }, "width"},
          {[](Call& c) {
             c.source.mask = "window(width)", c.in.params = {{"width", 1}, {"widht", 1}};
           },
           "widht"},
          {[](Call& c) {
             c.source.mask = "window(w)", c.in.params = {{"w", 1}, {"w", 1}};
           },
           "'w'"},
          {[](Call& c) { c.read("t[kv]", c.view(DType::u8, {6})); },
           "from 0 to 6, but axis 0 of its shape [6] has size 6"},
          {[](Call& c) {
             c.read("t[b, h]", c.view(DType::u8, {2, 3}));
           },
           "indexed by h"},
          {[](Call& c) { c.read("t[q]", c.view(DType::u8, {6})), c.in.q_offset = align_end; }, "from 2 to 6"},
          {[](Call& c) { c.read("t[q] > 0", c.view(DType::e4m3, {5})); }, "e4m3"},
          {[](Call& c) { c.pack(), c.read("t[q]", c.view(DType::u8, {9})); }, "t[q_start + q - q_offset]"},
          {[](Call& c) { c.pack(), c.read("t[kv]", c.view(DType::u8, {11})); }, "t[kv_start + kv - kv_offset]"},
      });
}

TEST_CASE("a short axis is allowed when the mask guards its index, or the host cannot know the length", "[api]") {
  Call call;
  call.read("kv < 6 && !t[kv]", call.view(DType::boolean, {6}));
  CHECK(compile(call.source).block_mask(call.in).at(0, 0, 0, 0) == Block::partial);
  call.source.mask = "!t[kv]";
  call.in.kv_lens = call.view(DType::i32, {2});
  CHECK(compile(call.source).block_mask(call.in).at(1, 0, 0, 0) == Block::empty);
  CHECK(mentions(error_of([&] { compile(call.source).block_mask(call.in, {.block_rows = 0}); }), "got 0 x 128"));
}

TEST_CASE("a call without queries succeeds, and checking a planned call allocates nothing", "[api]") {
  for (const int empty_axis : {0, 1, 2}) {
    Call call;
    call.source = {.mask = "causal && a_name_too_long_for_a_small_string[q] == w", .score = "score * boost"};
    call.in.params = {{"w", 3}, {"a_name_too_long_for_a_small_string", call.view(DType::i32, {5})}, {"boost", 2.0}};
    for (Tensor* tensor : {&call.in.q, &call.in.k, &call.in.v, &call.outputs.out}) {
      tensor->shape[empty_axis] = 0;
      tensor->data = nullptr;
    }
    const Attention attention = compile(call.source);
    attention.forward(call.in, call.outputs);
    CHECK(attention.plan_bytes(call.in) == 0);
    CHECK(attention.block_mask(call.in).blocks.empty());

    const std::int64_t before_planning = allocations;
    Plan plan = attention.plan(call.in);
    const std::int64_t before = allocations;
    attention.forward(plan, call.in, call.outputs);
    plan.update(call.in);
    plan.update();
    const std::int64_t after = allocations;
    CHECK(before > before_planning);
    CHECK(after == before);
  }
}

}  // namespace maskl::test
