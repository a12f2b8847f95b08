// Single instructions against answers worked out from the PTX manual, and a few whole idioms.
#include <bit>
#include <cmath>
#include <cstdint>

#include "harness.h"

using gpusim::DeviceArray;

namespace {

template <class Result, class Function, class... Arguments>
__global__ void call(Result* result, Function function, Arguments... arguments) {
  *result = function(arguments...);
}

// The operands are kernel parameters, so that the compiler cannot fold them.
template <class Result, class Function, class... Arguments>
Result on_device(Function function, Arguments... arguments) {
  const DeviceArray<Result> result(1);
  call<<<1, 1>>>(result.data(), function, arguments...);
  return result.read()[0];
}

// Runs PTX that computes r or rd from a, b, c or their 64-bit forms ad, bd, cd. Untyped registers also hold floats.
#define PTX(text, ...)                                                                                              \
  on_device<uint64_t>(                                                                                              \
      [] __device__(uint64_t a, uint64_t b = 0, uint64_t c = 0) {                                                   \
        uint64_t narrow, wide;                                                                                      \
        asm("{.reg .b32 r, a, b, c; .reg .b64 rd, ad, bd, cd; .reg .b16 h; .reg .pred p, q;"                        \
            "mov.b64 ad, %2; mov.b64 bd, %3; mov.b64 cd, %4; mov.b32 r, 0; mov.b64 rd, 0;"                          \
            "cvt.u32.u64 a, ad; cvt.u32.u64 b, bd; cvt.u32.u64 c, cd;" text "; cvt.u64.u32 %0, r; mov.b64 %1, rd;}" \
            : "=l"(narrow), "=l"(wide)                                                                              \
            : "l"(a), "l"(b), "l"(c));                                                                              \
        return narrow | wide;                                                                                       \
      },                                                                                                            \
      __VA_ARGS__)

uint64_t bits(float x) { return std::bit_cast<uint32_t>(x); }
uint64_t bits(double x) { return std::bit_cast<uint64_t>(x); }

}  // namespace

TEST(integer_instructions) {
  EXPECT(PTX("mul.hi.s32 r, a, b", -3, 0x40000000) == 0xffffffff);
  EXPECT(PTX("mul.hi.u32 r, a, b", -3, 0x40000000) == 0x3fffffff);
  EXPECT(PTX("mul.hi.u64 rd, ad, bd", ~0ULL, ~0ULL) == ~1ULL);
  EXPECT(PTX("mad.wide.s32 rd, a, b, cd", -2, 3, 1) == -5ULL);
  EXPECT(PTX("shr.s32 r, a, b", 0x80000000, 99) == 0xffffffff);
  EXPECT(PTX("shl.b32 r, a, b", 1, 32) == 0);
  EXPECT(PTX("rem.s32 r, a, b", -7, 3) == 0xffffffff);
  EXPECT(PTX("min.s32 r, a, b", -1, 1) == 0xffffffff);
  EXPECT(PTX("add.cc.u32 c, a, b; addc.u32 r, 0, 0", 0xffffffff, 1) == 1);
  EXPECT(PTX("sub.cc.u32 c, a, b; subc.u32 r, 5, 0", 0, 1) == 4);
  EXPECT(PTX("setp.lt.s32 p, a, b; setp.hi.and.u32 q, a, c, !p; selp.b32 r, 7, 9, q", 3, 2, 1) == 7);
}

TEST(bit_instructions) {
  EXPECT(PTX("bfe.s32 r, a, b, c", 0xabcd, 4, 8) == 0xffffffbc);
  EXPECT(PTX("bfi.b32 r, a, b, c, 8", 0x1ff, 0x12345678, 8) == 0x1234ff78);
  EXPECT(PTX("prmt.b32 r, a, b, c", 0x33221180, 0x77665544, 0x8471) == 0xff447711);
  EXPECT(PTX("shf.l.wrap.b32 r, a, b, c", 0xa0000000, 0x1, 36) == 0x1a);
  EXPECT(PTX("shf.r.clamp.b32 r, a, b, c", 1, 2, 36) == 2);
  EXPECT(PTX("lop3.b32 r, a, b, c, 0xca", 0xf0, 0xcc, 0xaa) == 0xca);
  EXPECT(PTX("bfind.u32 r, a", 0x50) == 6);
  EXPECT(PTX("brev.b32 r, a", 6) == 0x60000000);
  EXPECT(PTX("clz.b64 r, ad", 1) == 63);
}

TEST(float_instructions) {
  EXPECT(PTX("add.rp.f32 r, a, b", bits(1.0F), bits(0x1p-40F)) == bits(1.0F) + 1);
  EXPECT(PTX("fma.rm.f32 r, a, b, c", bits(-0x1p-20F), bits(0x1p-20F), bits(1.0F)) == bits(1.0F) - 1);
  EXPECT(PTX("mul.f32 r, a, b", bits(0x1p-126F), bits(0.5F)) == bits(0x1p-127F));
  EXPECT(PTX("mul.ftz.f32 r, a, b", bits(0x1p-126F), bits(-0.5F)) == bits(-0.0F));
  EXPECT(PTX("sub.f32 r, a, a", bits(INFINITY)) == 0x7fffffff);
  EXPECT(PTX("max.f32 r, a, b", bits(-0.0F), bits(0.0F)) == 0);
  EXPECT(PTX("min.f32 r, a, b", bits(NAN), bits(2.0F)) == bits(2.0F));
  EXPECT(PTX("setp.geu.f32 p, a, b; setp.ne.xor.f32 q, a, b, p; selp.b32 r, 1, 0, q", bits(NAN), 0) == 1);
  EXPECT(PTX("ex2.approx.ftz.f32 r, a", bits(-INFINITY)) == 0);
  EXPECT(PTX("div.approx.f32 r, a, b", bits(0x1p127F), bits(0x1p127F)) == 0);
  EXPECT(PTX("div.rn.f64 rd, ad, bd", bits(1.0), bits(3.0)) == bits(1.0 / 3));
  EXPECT(PTX("fma.rn.bf16x2 r, a, b, c", 0x40003f80, 0x40404040, 0x3f80bf80) == 0x40e04000);
}

TEST(conversions) {
  EXPECT(PTX("cvt.rn.bf16x2.f32 r, a, b", 0x3f808000, 0x3f818000) == 0x3f803f82);
  EXPECT(PTX("cvt.rz.f16.f32 h, a; cvt.u32.u16 r, h", bits(1e9F)) == 0x7bff);
  EXPECT(PTX("cvt.rni.s64.f64 rd, ad", bits(-2.5)) == -2ULL);
  EXPECT(PTX("cvt.rzi.s32.f32 r, a", bits(1e20F)) == 0x7fffffff);
  EXPECT(PTX("cvt.rzi.u32.f32 r, a", bits(-3.0F)) == 0);
  EXPECT(PTX("cvt.rmi.f32.f32 r, a", bits(-0.5F)) == bits(-1.0F));
  EXPECT(PTX("cvt.rn.f64.s64 rd, ad", (1LL << 53) + 3) == bits(0x1p53 + 4));
  EXPECT(PTX("cvt.rz.f32.u32 r, a", 0xffffffff) == bits(0x1p32F) - 1);
  EXPECT(PTX("cvt.s64.s8 rd, a", 0x180) == -128ULL);
}

namespace {

__device__ __noinline__ int collatz_steps(int n) {
  int steps = 0;
  for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}

__global__ void diverge_then_meet(int* out) {
  __shared__ int warp_sums[2];
  int sum = collatz_steps(threadIdx.x + 1);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  const int odd_threads = __syncthreads_count(threadIdx.x % 2);
  if (threadIdx.x == 0) *out = 100 * (warp_sums[0] + warp_sums[1]) + odd_threads;
}

// Multiplies a row-major 16 x 16 matrix by a row-major 16 x 8 one, both in bf16.
__global__ void multiply_tiles(const uint4* tiles, float* product) {
  __shared__ uint4 rows[48];
  const unsigned lane = threadIdx.x, base = __cvta_generic_to_shared(rows);
  for (unsigned i = lane; i < 48; i += 32) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(base + 16 * i), "l"(tiles + i) : "memory");
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  float d[4];
  asm volatile(
      "{.reg .b32 a<4>, b<2>;"
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a0, a1, a2, a3}, [%4];"
      "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {b0, b1}, [%5];"
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {a0, a1, a2, a3}, {b0, b1},"
      "{0f3F800000, 0f3F800000, 0f3F800000, 0f3F800000};}"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(base + lane % 16 * 32 + lane / 16 * 16), "r"(base + 512 + lane % 16 * 16)
      : "memory");
  for (int i = 0; i < 4; ++i) product[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = d[i];
}

}  // namespace

TEST(divergent_calls_and_barriers) {
  int steps = 0;
  for (int start = 1; start <= 64; ++start) {
    for (int n = start; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  }
  const DeviceArray<int> out(1);
  diverge_then_meet<<<1, 64>>>(out.data());
  EXPECT(out.holds({100 * steps + 32}));
}

TEST(tensor_core_product) {
  const auto value = [](int i) { return static_cast<float>(i * i % 23 - 11); };
  std::vector<uint16_t> tiles;
  for (int i = 0; i < 384; ++i) tiles.push_back(bits(value(i)) >> 16);
  std::vector<float> expected(128, 1);
  for (int i = 0; i < 128; ++i) {
    for (int k = 0; k < 16; ++k) expected[i] += value(i / 8 * 16 + k) * value(256 + k * 8 + i % 8);
  }
  const DeviceArray<uint16_t> in(tiles);
  const DeviceArray<float> out(128);
  multiply_tiles<<<1, 32>>>(reinterpret_cast<uint4*>(in.data()), out.data());
  EXPECT(out.holds(expected));
}

FAULT(unknown_instruction, "unsupported: the PTX instruction sad.u32") {
  EXPECT((bug ? PTX("sad.u32 r, a, b, c", 1, 2, 3) : PTX("add.u32 r, a, c", 1, 2, 3)) == 4);
}

FAULT(unknown_modifier, "unsupported: the PTX instruction add.sat.s32") {
  EXPECT((bug ? PTX("add.sat.s32 r, a, b", 1, 2) : PTX("add.s32 r, a, b", 1, 2)) == 3);
}
