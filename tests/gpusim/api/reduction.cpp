#include "api/reduction.h"

#include <cstring>

#include "core/diagnostics.h"
#include "core/numerics.h"

namespace gpusim {
namespace {

// A 16-bit float that rounds after every operation, as NCCL's do.
template <bool kIsBfloat>
class Narrow {
 public:
  Narrow() = default;
  Narrow(double x) : bits_(kIsBfloat ? to_bf16(static_cast<float>(x)) : to_f16(x)) {}
  operator float() const { return kIsBfloat ? from_bf16(bits_) : from_f16(bits_); }

 private:
  uint16_t bits_;
};

template <class Visit>
void with_type(ncclDataType_t type, const Visit& visit) {
  if (type == ncclInt8) return visit(int8_t{});
  if (type == ncclUint8) return visit(uint8_t{});
  if (type == ncclInt32) return visit(int32_t{});
  if (type == ncclUint32) return visit(uint32_t{});
  if (type == ncclInt64) return visit(int64_t{});
  if (type == ncclUint64) return visit(uint64_t{});
  if (type == ncclFloat16) return visit(Narrow<false>{});
  if (type == ncclBfloat16) return visit(Narrow<true>{});
  if (type == ncclFloat32) return visit(float{});
  if (type == ncclFloat64) return visit(double{});
  unsupported("the NCCL type ", type);
}

// The library is built with -fwrapv, so integers wrap.
template <class T>
T combine(ncclRedOp_t operation, T total, T x) {
  if (operation == ncclMax) return x > total || total != total ? x : total;
  if (operation == ncclMin) return x < total || total != total ? x : total;
  return operation == ncclProd ? static_cast<T>(total * x) : static_cast<T>(total + x);
}

}  // namespace

size_t bytes_of(ncclDataType_t type) {
  size_t bytes = 0;
  with_type(type, [&](auto value) { bytes = sizeof value; });
  return bytes;
}

void reduce(ncclDataType_t type, ncclRedOp_t operation, int rank, int ranks, std::span<const uint8_t> part,
            uint8_t* total) {
  with_type(type, [&]<class T>(T) {
    for (size_t at = 0; at < part.size(); at += sizeof(T)) {
      T x, sum;
      std::memcpy(&x, &part[at], sizeof x);
      std::memcpy(&sum, total + at, sizeof sum);
      // An average scales floats before the sum, by a rounded factor, and divides integers after it.
      if (operation == ncclAvg && !std::is_integral_v<T>) x = static_cast<T>(x * static_cast<T>(1.0 / ranks));
      sum = rank == 0 ? x : combine(operation, sum, x);
      if (operation == ncclAvg && std::is_integral_v<T> && rank == ranks - 1) sum = static_cast<T>(sum / ranks);
      std::memcpy(total + at, &sum, sizeof sum);
    }
  });
}

}  // namespace gpusim
